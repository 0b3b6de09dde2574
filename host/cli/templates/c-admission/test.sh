"${CC:-cc}" -Ibuild/include -Wno-attributes -ffunction-sections -o build/test \
    -Wl,--allow-multiple-definition,--gc-sections \
    tests/test.c src/*.c build/include/hostler/admission.c
build/test
echo "the tests passed"
