// Numbers and text for people.
#include "core/text.h"

#include "tests/support/scratch.h"

namespace titanite::test {

TEST_CASE("text: numbers for people, and no control character for a terminal") {
    CHECK(format_count(2'127'532'032) == "2,127,532,032");
    CHECK(format_duration(3723) == "1:02:03");
    CHECK(printable("a\x1b[2J\xc2\x9b é\n") == "a\\x1b[2J\\u009b é\n");
}

}  // namespace titanite::test
