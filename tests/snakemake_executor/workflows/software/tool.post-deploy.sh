#!/usr/bin/env bash
# Stands for a package with a program and an activation script, so that nothing is downloaded.
mkdir -p "$CONDA_PREFIX/bin" "$CONDA_PREFIX/etc/conda/activate.d"
printf '#!/bin/sh\necho "the tool $*"\n' >"$CONDA_PREFIX/bin/tool"
chmod +x "$CONDA_PREFIX/bin/tool"
echo 'local here=$PWD; export ACTIVATED_IN=$here; echo activated >>activations.txt' \
    >"$CONDA_PREFIX/etc/conda/activate.d/tool.sh"
