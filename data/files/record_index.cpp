#include "data/files/record_index.h"

#include <algorithm>

#include "core/json.h"
#include "data/files/json_text.h"

namespace titanite {
namespace {

using Span = RecordIndex::Span;

constexpr int64_t chunk_units = 1 << 20;
constexpr int64_t piece_units = 1 << 16;
constexpr size_t deepest_brackets = 256;  // a little beyond what the parser takes, so that it gives the error

bool is_json_space(int letter) { return letter == ' ' || letter == '\t' || letter == '\r' || letter == '\n'; }

class Cursor {
public:
    static constexpr int end = -1;

    struct Position {
        int64_t offset = 0;
        int64_t line = 1;
    };

    explicit Cursor(const TextFile& file) : file_(file), size_(file.size()) {}

    const Position& position() const { return at_; }

    int peek() {
        if (static_cast<size_t>(at_.offset - chunk_offset_) >= chunk_.size()) {
            if (at_.offset == size_) return end;
            chunk_offset_ = at_.offset;
            chunk_ = file_.outline(at_.offset, std::min(chunk_units, size_ - at_.offset));
        }
        return static_cast<uint8_t>(chunk_[at_.offset - chunk_offset_]);
    }

    int take() {
        const int letter = peek();
        if (letter == end) return end;
        at_.offset++;
        if (letter == '\n') at_.line++;
        return letter;
    }

    int peek_past_blanks() {
        while (is_json_space(peek())) take();
        return peek();
    }

private:
    const TextFile& file_;
    int64_t size_;
    Position at_;
    int64_t chunk_offset_ = 0;
    std::string chunk_;
};

// From after the opening quote. No string has a line break, so a missing quote spoils one line at most.
bool pass_string(Cursor& cursor) {
    for (int letter = cursor.take(); letter != '"'; letter = cursor.take()) {
        if (letter == '\\') letter = cursor.take();
        if (letter == '\n' || letter == Cursor::end) return false;
    }
    return true;
}

// Returns whether the value's brackets and quotes match. The rest is the parser's business.
bool pass_value(Cursor& cursor) {
    std::string closers;
    while (!closers.empty() || (cursor.peek() != ',' && cursor.peek() != ']')) {
        const int letter = cursor.take();
        if (letter == Cursor::end || (letter == '"' && !pass_string(cursor))) return false;
        if (letter == '{' || letter == '[') {
            closers += letter == '{' ? '}' : ']';
            if (closers.size() > deepest_brackets) return false;
        } else if (letter == '}' || letter == ']') {
            if (closers.empty() || closers.back() != letter) return false;
            closers.pop_back();
            if (closers.empty()) break;
        }
    }
    return true;
}

class ValueScanner {
public:
    explicit ValueScanner(const TextFile& file) : file_(file), cursor_(file) {}

    RecordIndex scan() {
        index_.is_array = cursor_.peek_past_blanks() == '[';
        if (!index_.is_array) {
            while (cursor_.peek_past_blanks() != Cursor::end) add_value();
            return std::move(index_);
        }
        const int64_t first_line = cursor_.position().line;
        cursor_.take();
        if (!scan_elements()) return std::move(index_);
        const int64_t last_line = cursor_.position().line;
        if (cursor_.peek_past_blanks() == Cursor::end) return std::move(index_);
        if (last_line == first_line && cursor_.position().line > last_line)
            return index_lines(file_);  // the array was only a bad first line
        throw InputError("{}:{}: the JSON array has ended, but more follows; a file holds one array, so split it",
                         file_.path().string(), cursor_.position().line);
    }

private:
    // Returns whether it came to the closing bracket.
    bool scan_elements() {
        bool separated = true;
        for (int next = cursor_.peek_past_blanks(); next != ']'; next = cursor_.peek_past_blanks()) {
            if (next == Cursor::end) {
                add_fault("the JSON array is never closed, so the file may be cut off; copy it again, or add the ]");
                return false;
            }
            if (next == ',') {
                cursor_.take();
                if (separated || cursor_.peek_past_blanks() == ']')
                    add_fault("not valid JSON: the array has a comma too many; remove it");
                separated = true;
                continue;
            }
            if (!separated) blame_next("not valid JSON: there is no comma before this record; add one");
            add_value();
            separated = false;
        }
        cursor_.take();
        return true;
    }

    void add_value() {
        const Cursor::Position start = cursor_.position();
        const bool is_whole = pass_value(cursor_);
        const int64_t length = cursor_.position().offset - start.offset;
        index_.spans.push_back({start.offset, length, start.line});
        if (is_whole && length > 0) return;
        std::string problem = "not valid JSON";
        try {
            parse_json(file_.read(start.offset, std::min(length, longest_record)), start.line);
        } catch (const InputError& error) {
            problem = error.what();
        }
        throw InputError("{}:{}: record {}: {}. It cannot be skipped, since nothing shows where the next record starts",
                         file_.path().string(), start.line, index_.spans.size(), problem);
    }

    void blame_next(const char* problem) { index_.problems[std::ssize(index_.spans)] = problem; }

    void add_fault(const char* problem) {
        blame_next(problem);
        index_.spans.push_back({cursor_.position().offset, 0, cursor_.position().line});
    }

    const TextFile& file_;
    Cursor cursor_;
    RecordIndex index_;
};

// Every byte-level tokenizer starts a word at a space after a letter. For text without those, Qwen's and Llama's also
// start one after a line break. The last resort only keeps characters whole.
int64_t end_of_piece(std::string_view text) {
    using Test = bool (*)(uint8_t before, uint8_t after);
    for (const Test is_boundary : std::initializer_list<Test>{
             [](uint8_t before, uint8_t after) { return after == ' ' && std::isalpha(before) != 0; },
             [](uint8_t before, uint8_t after) { return before == '\n' && !is_json_space(after); },
             [](uint8_t before, uint8_t after) { return after == ' ' && !is_json_space(before); },
             [](uint8_t before, uint8_t after) { return before != '\r' && (after & 0xc0) != 0x80; }}) {
        for (size_t at = text.size() - 1; at > text.size() / 8; at--) {
            if (is_boundary(text[at - 1], text[at])) return static_cast<int64_t>(at);
        }
    }
    return std::ssize(text);
}

}  // namespace

RecordIndex index_lines(const TextFile& file) {
    RecordIndex index;
    Span line;
    bool blank = true;
    for (int64_t offset = 0, size = file.size(); offset < size; offset += chunk_units) {
        const std::string chunk = file.outline(offset, std::min(chunk_units, size - offset));
        for (std::string_view rest = chunk; !rest.empty();) {
            const std::string_view text = rest.substr(0, rest.find('\n'));
            line.length += std::ssize(text);
            blank = blank && std::all_of(text.begin(), text.end(), is_json_space);
            if (text.size() == rest.size()) break;  // the line goes on in the next chunk
            if (!blank) index.spans.push_back(line);
            line = {.offset = line.offset + line.length + 1, .line = line.line + 1};
            blank = true;
            rest.remove_prefix(text.size() + 1);
        }
    }
    if (!blank) index.spans.push_back(line);
    return index;
}

RecordIndex index_values(const TextFile& file) { return ValueScanner(file).scan(); }

RecordIndex index_pieces(const TextFile& file) {
    RecordIndex index;
    Span piece;
    for (const int64_t size = file.size(); piece.offset < size; piece.offset += piece.length) {
        const std::string text = file.outline(piece.offset, std::min(piece_units, size - piece.offset));
        piece.length = piece.offset + piece_units >= size ? std::ssize(text) : end_of_piece(text);
        index.spans.push_back(piece);
        piece.line += std::count(text.begin(), text.begin() + piece.length, '\n');
    }
    return index;
}

}  // namespace titanite
