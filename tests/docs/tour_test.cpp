// The tour's list of files is true, and short enough to read in a weekend.
#include "tests/docs/page.h"

namespace titanite::test {

TEST_CASE("docs: the tour's files have under 6,700 lines, and mention no format, plan or recommender") {
    const Page tour("docs/tour.md");
    const Words text = lines_of(read_file(tour.path));
    std::vector<fs::path> files;
    for (const CodeSpan& span : tour.spans) {
        if (!text[span.line - 1].starts_with("| ")) continue;
        if (fs::path(span.text).has_extension()) {
            files.emplace_back(span.text);
        } else {
            files.insert(files.end(), {span.text + ".h", span.text + ".cpp"});
        }
    }
    REQUIRE(files.size() > 40);
    size_t lines = 0;
    for (const fs::path& file : files) {
        const std::string code = read_file(file);
        lines += lines_of(code).size();
        for (const char* word : {"safetensors", "JSON", "Parquet", "`plan`", "ecommender", "DLRM", "Dlrm"})
            CHECK_MESSAGE(code.find(word) == code.npos, file.string(), " mentions ", word);
    }
    CHECK(lines < 6700);
}

}  // namespace titanite::test
