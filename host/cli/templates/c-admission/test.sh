# GNU C defines `unix` as a macro, and the bindings have a field of that name.
"${CC:-cc}" -Uunix -Ibuild/include -Wno-attributes -ffunction-sections -o build/test \
    -Wl,--allow-multiple-definition,--gc-sections \
    tests/test.c src/*.c build/include/hostler/admission.c
build/test
echo "the tests passed"
