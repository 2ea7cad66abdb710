#include "tests/docs/page.h"

#include <algorithm>
#include <sstream>
#include <utility>

namespace titanite::test {
namespace {

constexpr size_t nowhere = std::string::npos;

std::string single_spaced(const std::string& text) {
    std::string result;
    for (const std::string& word : words_of(text)) result += (result.empty() ? "" : " ") + word;
    return result;
}

bool fits_pattern(std::string_view pattern, std::string_view text) {
    constexpr std::string_view gap = "…";
    const size_t at = pattern.find(gap);
    if (at == nowhere) return pattern == text;
    if (!text.starts_with(pattern.substr(0, at))) return false;
    for (size_t rest = at; rest <= text.size(); rest++) {
        if (fits_pattern(pattern.substr(at + gap.size()), text.substr(rest))) return true;
    }
    return false;
}

// As GitHub makes it. A heading that comes again gets a number.
void add_anchor(const std::string& heading, std::set<std::string>& anchors) {
    std::string name;
    for (const unsigned char letter : heading.substr(heading.find(' ') + 1)) {
        if (std::isalnum(letter) != 0 || letter == '_') name += static_cast<char>(std::tolower(letter));
        if (letter == ' ' || letter == '-') name += '-';
    }
    std::string anchor = name;
    for (int n = 1; anchors.contains(anchor); n++) anchor = name + "-" + std::to_string(n);
    anchors.insert(anchor);
}

// Links and spans may run over several lines.
void read_paragraph(const std::string& text, int first_line, Page& page) {
    const auto line_at = [&](size_t at) {
        return first_line + static_cast<int>(std::count(text.data(), text.data() + at, '\n'));
    };
    const auto between = [&](size_t open, size_t close) {
        return single_spaced(text.substr(open + 1, close - open - 1));
    };
    std::vector<size_t> brackets;
    for (size_t at = 0; at < text.size(); at++) {
        if (text[at] == '`' && text.find('`', at + 1) != nowhere) {
            const size_t end = text.find('`', at + 1);
            page.spans.push_back({line_at(at), between(at, end)});
            at = end;
        } else if (text[at] == '[') {
            brackets.push_back(at);
        } else if (text[at] == ']' && !brackets.empty()) {
            if (text[at + 1] == '(')
                page.links.push_back({line_at(at), between(brackets.back(), at), between(at + 1, text.find(')', at))});
            brackets.pop_back();
        }
    }
}

// Those of its commands, without the prompt, or else the others.
Words transcript_lines(const Words& lines, bool of_commands) {
    Words chosen;
    bool continued = false;
    for (const std::string& line : lines) {
        const bool is_command = continued || line.starts_with("$ ");
        if (is_command == of_commands) chosen.push_back(is_command && !continued ? line.substr(2) : line);
        continued = is_command && line.ends_with('\\');
    }
    return chosen;
}

}  // namespace

Words CodeBlock::marks(const std::string& name) const {
    Words found;
    for (const std::string& comment : comments) {
        if (comment.starts_with(name + ": ")) found.push_back(comment.substr(name.size() + 2));
    }
    return found;
}

Words CodeBlock::commands() const {
    if (is_transcript()) return transcript_lines(lines, true);
    return language == "sh" || language == "bash" || language == "shell" ? lines : Words();
}

Words CodeBlock::output() const { return is_transcript() ? transcript_lines(lines, false) : Words(); }

Page::Page(const fs::path& file) : path(file) {
    const Words lines = lines_of(read_file(file)) + Words{""};
    Words comments;
    std::string paragraph;
    int paragraph_line = 1;
    for (int i = 0; i < std::ssize(lines); i++) {
        const std::string line = single_spaced(lines[i]);
        if (line.starts_with("<!-- ") && line.ends_with(" -->")) {
            comments.push_back(line.substr(5, line.size() - 9));
        } else if (line.starts_with("```")) {
            CodeBlock block{.line = i + 1, .language = line.substr(3), .comments = std::exchange(comments, {})};
            const size_t indent = lines[i].find('`');  // within a list
            for (i++; i < std::ssize(lines) && single_spaced(lines[i]) != "```"; i++)
                block.lines.push_back(lines[i].substr(std::min(indent, lines[i].size())));
            blocks.push_back(block);
        } else if (!line.empty()) {
            if (line.starts_with('#')) add_anchor(line, anchors);
            paragraph += line + "\n";
            comments.clear();
            continue;
        }
        read_paragraph(std::exchange(paragraph, ""), paragraph_line, *this);
        paragraph_line = i + 2;
    }
}

std::vector<Page> manual_pages() {
    if (const char* chosen = std::getenv("DOCS_PAGE")) return {Page(chosen)};
    std::set<fs::path> files{"README.md", "tests/fixtures/README.md"};
    if (fs::exists("CONTRIBUTING.md")) files.insert("CONTRIBUTING.md");
    for (const fs::directory_entry& entry : fs::directory_iterator("docs")) {
        if (entry.path().extension() == ".md") files.insert(entry.path());
    }
    std::vector<Page> pages;
    for (const fs::path& file : files) pages.emplace_back(file);
    return pages;
}

void check_no_faults(const Words& faults) {
    std::string all;
    for (const std::string& fault : faults) all += "\n" + fault;
    CHECK_MESSAGE(faults.empty(), all);
}

Words lines_of(const std::string& text) {
    Words lines;
    std::istringstream stream(text);
    for (std::string line; std::getline(stream, line);) lines.push_back(line);
    return lines;
}

std::string first_misquoted(const Words& quoted, const Words& lines) {
    auto next = lines.begin();
    for (const std::string& line : quoted) {
        std::string pattern = single_spaced(line);
        if (pattern.empty() || pattern == "…") continue;
        next = std::find_if(next, lines.end(),
                            [&](const auto& text) { return fits_pattern(pattern, single_spaced(text)); });
        if (next == lines.end()) return pattern;
        ++next;
    }
    return "";
}

}  // namespace titanite::test
