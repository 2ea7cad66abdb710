// What most tests need: the fixtures, a folder to write in, and a look at an error's message.
// Tests run from the project's root.
#pragma once

#include <doctest/doctest.h>

#include <cstdlib>
#include <string>

#include "core/error.h"
#include "core/files.h"

namespace titanite::test {

inline fs::path fixture(const std::string& name) { return fs::absolute("tests/fixtures") / name; }

// A new folder that is deleted with this object.
class Scratch {
public:
    Scratch() {
        std::string name = fs::temp_directory_path() / "titanite-test-XXXXXX";
        EXPECT(mkdtemp(name.data()) != nullptr);
        path_ = name;
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() {
        std::error_code ignored;
        fs::remove_all(path_, ignored);
    }

    const fs::path& path() const { return path_; }
    fs::path operator/(const fs::path& name) const { return path_ / name; }

    fs::path write(const fs::path& name, std::string_view content) const {
        fs::create_directories((path_ / name).parent_path());
        write_file(path_ / name, content);
        return path_ / name;
    }

    fs::path copy(const fs::path& source, const fs::path& name) const {
        fs::copy(source, path_ / name, fs::copy_options::recursive);
        return path_ / name;
    }

private:
    fs::path path_;
};

inline void flip_bit(const fs::path& path, size_t place) {
    std::string content = read_file(path);
    content.at(place) ^= 1;
    write_file(path, content);
}

// The message of the InputError that `action` throws, or "no error".
template <class Action>
std::string input_error(const Action& action) {
    try {
        action();
    } catch (const InputError& error) {
        return error.what();
    }
    return "no error";
}

inline void check_mentions(const std::string& text, std::initializer_list<std::string> parts) {
    for (const std::string& part : parts) {
        CHECK_MESSAGE(text.find(part) != std::string::npos, "expected \"", part, "\" in: ", text);
    }
}

}  // namespace titanite::test
