#compdef taper
local -a specs listed
local command=''
if ((CURRENT > 2)); then
    shift words
    ((CURRENT--))
    command=${words[1]#help}
fi
case $command in
@COMMANDS@
esac
if [[ -z $command && $PREFIX != -* ]]; then
    _describe command listed
else
    _arguments -S : $specs
fi
