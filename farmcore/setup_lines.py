"""The user's `setup` lines as part of a bash script, which stops at the first of them that fails."""

import re
from collections.abc import Sequence

# Batch shells often lack the `module` function that an interactive one has.
_FIND_MODULE = """\
for file in "$MODULESHOME/init/bash" /etc/profile.d/{*lmod,*modules}.sh; do
    type module >/dev/null 2>&1 || [ ! -r "$file" ] || . "$file"
done
"""

# Unlike `set -e`, this minds only the user's own lines, not those in a file or function that they call.
# The lines get no standard input, where a ticket or a request may be waiting.
_SETUP = """\
hpcfarm_depth=${#BASH_SOURCE[@]}
trap 'hpcfarm_status=$?; [ ${#BASH_SOURCE[@]} -gt $hpcfarm_depth ] || {
    echo "hpcfarm: setup failed with status $hpcfarm_status at: $BASH_COMMAND" >&2
    exit $hpcfarm_status; }' ERR
{ :
%s
} </dev/null
trap - ERR"""


def guarded_setup(lines: Sequence[str]) -> str:
    text = "\n".join(lines)
    if not text.strip():
        return ""
    return (_FIND_MODULE if re.search(r"\b(module|ml)\b", text) else "") + _SETUP % text
