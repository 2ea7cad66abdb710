// Fingerprints, by which a resumed run knows its files.
#include "core/checksum.h"

#include "tests/support/scratch.h"

namespace titanite::test {

TEST_CASE("fingerprint: of large files is sampled, and of none depends on the name") {
    const Scratch scratch;
    std::vector<fs::path> files(512, scratch.write("a", std::string(1 << 20, 'a')));  // each gets 2 blocks of 64 KiB
    const std::string before = fingerprint(files);
    files[7] = scratch.copy(files[0], "b");
    flip_bit(files[7], 1 << 19);
    CHECK(fingerprint(files) == before);
    CHECK(fingerprint({files[7]}) != fingerprint({files[0]}));
    flip_bit(files[7], (1 << 20) - 1);
    CHECK(fingerprint(files) != before);
}

}  // namespace titanite::test
