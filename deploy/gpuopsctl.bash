# shellcheck shell=bash
# Completion for gpuopsctl. Verbs, options and their choices come from its own help.

_gpuopsctl() {
    local program=$1 word=$2 previous=$3 verbs verb='' help value choices='' i operands=0
    local -a daemon=(--timeout 1)
    verbs=$("$program" --help | sed -n 's/^  \([a-z][a-z]*\) .*/\1/p')
    for ((i = 1; i < COMP_CWORD; i++)); do
        case ${COMP_WORDS[i]} in
        --socket | --device) daemon+=("${COMP_WORDS[@]:i++:2}") ;;
        -*) ;;
        *)
            [[ -z $verb ]] || ((++operands))
            [[ -n $verb || $'\n'$verbs$'\n' != *$'\n'"${COMP_WORDS[i]}"$'\n'* ]] || verb=${COMP_WORDS[i]}
            ;;
        esac
    done
    help=$("$program" --help && "$program" ${verb:+"$verb"} --help)
    value=$(awk -v flag="$previous" '/^  -/ && $1 == flag && substr($0, length(flag) + 4, 1) != " " {
        print $2; exit }' <<<"$help")

    if [[ -n $value ]]; then
        [[ $value == *[A-Z]* ]] || choices=${value//|/ }
    elif [[ $word == -* ]]; then
        choices=$(awk '/^  -/ && !seen[$1]++ { print $1 }' <<<"$help")
    elif [[ -z $verb ]]; then
        choices=$verbs
    else
        case $verb:$operands in
        run:0) choices=$("$program" "${daemon[@]}" ops 2>/dev/null | sed 's/(.*//') ;;
        bench:0) choices="add scale connect elementwise search records eval" ;;
        share:1) choices="none all group:" ;;
        call:0 | get:0 | rm:0 | append:0 | set:0 | share:0 | search:0 | upsert:0 | delete:0 | bench:1)
            choices=$("$program" "${daemon[@]}" ls 2>/dev/null | awk 'NR > 1 { print $1 }')
            ;;
        esac
    fi
    # compgen expands its words, and some come from the daemon.
    mapfile -t COMPREPLY < <(compgen -W "${choices//[^[:alnum:][:space:]_.,:\/-]/}" -- "$word")
}

complete -o default -F _gpuopsctl gpuopsctl
