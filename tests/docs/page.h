// A page of the manual, cut into what its tests look at. docs/building.md says what they ask of a page.
#pragma once

#include <set>

#include "tests/support/program.h"

namespace titanite::test {

// What stands between two fences.
struct CodeBlock {
    int line = 0;  // of the first fence
    std::string language;
    Words lines;
    Words comments;  // the text of each <!-- comment --> just above it

    Words marks(const std::string& name) const;  // TEXT, of each comment that reads "name: TEXT"
    bool is_transcript() const { return !lines.empty() && lines[0].starts_with("$ "); }
    Words commands() const;  // the lines that are for a shell
    Words output() const;    // a transcript's other lines
};

struct Link {
    int line;
    std::string text;
    std::string target;
};

struct CodeSpan {
    int line;
    std::string text;
};

struct Page {
    explicit Page(const fs::path& file);

    std::string place(int line) const { return path.string() + ":" + std::to_string(line) + ": "; }

    fs::path path;
    std::vector<CodeBlock> blocks;
    std::vector<Link> links;
    std::vector<CodeSpan> spans;
    std::set<std::string> anchors;
};

// All of them, or the one that DOCS_PAGE names.
std::vector<Page> manual_pages();

// The checks return their faults, so that they can themselves be tried on pages that are wrong.
void check_no_faults(const Words& faults);

Words lines_of(const std::string& text);

// The first of `quoted` that is not among `lines` in its turn, or nothing. Spacing is ignored, and … matches any text.
std::string first_misquoted(const Words& quoted, const Words& lines);

}  // namespace titanite::test
