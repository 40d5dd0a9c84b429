# Completion of taper's commands, flags and their values, for bash.
_taper() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    local command='' flags='' words='' paths=''
    ((COMP_CWORD > 1)) && command=${COMP_WORDS[1]}
    [[ $command == help ]] && command=''
    # bash takes --flag=value for three words.
    if [[ $current == = ]]; then
        current=''
    elif [[ $previous == = ]]; then
        previous=${COMP_WORDS[COMP_CWORD - 2]}
    fi
    case $command:$previous in
@COMMANDS@
    esac
    [[ $current == -* ]] && words=$flags paths=''
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
    [[ -z $paths ]] || compopt -o default
}
complete -F _taper taper
