# shellcheck shell=bash
# Completion for prof, which is asked for its commands, flags and events.
_prof() {
    local line=${COMP_LINE:0:COMP_POINT} words word
    # Bash's own words end at each : and =, and events have both.
    read -ra words <<<"$line"
    [[ $line == *[[:space:]] ]] && words+=('')
    local kept=${words[-1]%"$2"}
    COMPREPLY=()
    while IFS=$'\t' read -r word _; do
        COMPREPLY+=("${word#"$kept"}")
    done < <("${1/#\~/$HOME}" generate candidates -- "${words[@]}" 2>/dev/null)
}
complete -o default -F _prof prof
