#compdef prof
# Completion for prof, which is asked for its commands, flags and events.
local -a lines
lines=(${(f)"$(${~words[1]} generate candidates -- "${(@Q)words[1,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)"})
if ((${#lines})); then
    lines=(${lines//:/\\:})
    lines=(${${lines%$'\t'}/$'\t'/:})
    _describe prof lines
else
    compset -P '--*='
    _files
fi
