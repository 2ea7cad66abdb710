// The manual's links lead somewhere, and what it says is in a file is there.
#include <cstdio>

#include "tests/docs/page.h"

namespace titanite::test {
namespace {

// A link whose text is code, as in [`Mlp::backward`](../model/layers/mlp.cpp), names the file or something in it.
std::string fault_in_code_link(const Link& link, const fs::path& file, const std::string& anchor) {
    const Words lines = lines_of(read_file(file));
    int first = 1, last = static_cast<int>(lines.size());
    if (!anchor.empty()) {
        // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion)
        const int count = std::sscanf(anchor.c_str(), "L%9d-L%9d", &first, &last);
        if (count == 1) last = first;
        if (count < 1 || first < 1 || first > last || last > std::ssize(lines)) return "there are no such lines";
    }
    if (!link.text.starts_with('`') || link.text.find('`', 1) != link.text.size() - 1) return "";
    const std::string name = link.text.substr(1, link.text.size() - 2);
    if (file.string().ends_with(name) || (file.parent_path() / "").string().ends_with(name)) return "";
    for (int i = first; i <= last; i++) {
        if (lines[i - 1].find(name) != std::string::npos) return "";
    }
    return name + " is not there";
}

std::string fault_in_link(const Page& page, const Link& link) {
    if (link.target.starts_with("https://") || link.target.starts_with("http://")) return "";
    const size_t hash = std::min(link.target.find('#'), link.target.size());
    const std::string anchor = link.target.substr(std::min(hash + 1, link.target.size()));
    const fs::path file = hash == 0 ? page.path : page.path.parent_path() / link.target.substr(0, hash);
    if (!fs::exists(file)) return "there is no such file";
    if (fs::is_directory(file)) return "";
    if (file.extension() != ".md") return fault_in_code_link(link, file, anchor);
    return anchor.empty() || Page(file).anchors.contains(anchor) ? "" : "there is no such heading";
}

Words broken_links(const Page& page) {
    Words faults;
    for (const Link& link : page.links) {
        const std::string fault = fault_in_link(page, link);
        if (!fault.empty()) faults.push_back(page.place(link.line) + link.target + ": " + fault);
    }
    return faults;
}

Words stale_excerpts(const Page& page) {
    Words faults;
    for (const CodeBlock& block : page.blocks) {
        for (const std::string& file : block.marks("from")) {
            const std::string line =
                first_misquoted(block.lines, fs::exists(file) ? lines_of(read_file(file)) : Words());
            if (!line.empty()) faults.push_back(page.place(block.line).append(file).append(" lacks: ").append(line));
        }
    }
    return faults;
}

}  // namespace

TEST_CASE("docs: links and excerpts are true") {
    for (const Page& page : manual_pages()) check_no_faults(broken_links(page) + stale_excerpts(page));
}

TEST_CASE("docs: links and excerpts that are not true are found") {
    const Scratch scratch;
    const std::string code = scratch.write("a.cpp", "int one();\nint two(int x);\n");
    const Page page(scratch.write("a.md", R"(# The `--tp` flag, twice
# The `--tp` flag, twice
[a](#the---tp-flag-twice-1) [`two`](a.cpp#L2) [`a.cpp`](a.cpp) `[code](b.md)` [web](https://example.com)

[over two
lines](b.md) ![picture](b.svg) [a](a.md#absent) [a](a.cpp#L3) [`three`](a.cpp) [`two`](a.cpp#L1)
<!-- from: )" + code + R"( -->
```cpp
int two(…);
int one();
```
)"));
    const std::string line_6 = page.place(6);
    CHECK(broken_links(page) == Words{line_6 + "b.md: there is no such file", line_6 + "b.svg: there is no such file",
                                      line_6 + "a.md#absent: there is no such heading",
                                      line_6 + "a.cpp#L3: there are no such lines",
                                      line_6 + "a.cpp: three is not there", line_6 + "a.cpp#L1: two is not there"});
    CHECK(stale_excerpts(page) == Words{page.place(8) + code + " lacks: int one();"});
}

}  // namespace titanite::test
