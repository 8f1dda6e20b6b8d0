# Completion for prof, which is asked for its commands, flags and events.
function __prof_candidates
    set -l word (commandline -ct)
    prof generate candidates -- (commandline -opc) "$word" 2>/dev/null | string match '*'
    or __fish_complete_path "$word"
end
complete -c prof -f -a '(__prof_candidates)'
