// Keeps a C++ compiler busy for some seconds, in its front end and in its optimiser.
#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <regex>
#include <set>
#include <sstream>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

template <int N> struct Item {
    long key;
    std::variant<int, std::string, std::vector<long>> value;
    bool operator<(const Item &other) const { return key < other.key; }
};

template <int N> std::string summarise(const std::vector<std::string> &lines)
{
    std::deque<Item<N>> items;
    std::map<std::string, std::set<Item<N>>> by_word;
    std::unordered_map<long, std::function<Item<N>()>> makers;
    const std::regex pattern("(\\w+) (\\d+)");
    for (const std::string &line : lines) {
        std::smatch match;
        if (std::regex_search(line, match, pattern)) {
            Item<N> item{std::stol(match[2]) * N, match[1].str()};
            items.push_back(item);
            by_word[match[1]].insert(item);
            makers[item.key] = [item] { return item; };
        }
    }
    std::sort(items.begin(), items.end());
    std::ostringstream out;
    for (const Item<N> &item : items)
        out << makers[item.key]().key << ' ' << by_word.size() << '\n';
    if constexpr (N > 1)
        out << summarise<N - 1>(lines);
    return out.str();
}

std::string summarise_all(const std::vector<std::string> &lines) { return summarise<2>(lines); }
