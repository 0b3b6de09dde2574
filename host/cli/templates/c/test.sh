#!/bin/sh
# Runs tests/test.c on this machine's own processor, with the bindings that a build writes.
set -eu
cd "$(dirname "$0")"
hostler plugin build .

# A test's own version of an import wins over the bindings', and imports that nobody calls go.
