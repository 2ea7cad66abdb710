// Runs the built program as a user would, and reads what it writes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/json.h"
#include "tests/support/scratch.h"

namespace titanite::test {

using Words = std::vector<std::string>;
Words operator+(Words a, const Words& b);
Words words_of(const std::string& text);  // cut at spaces

struct Outcome {
    int status;
    std::string out;
    std::string errors;

    std::vector<Json> json_lines() const;
};

std::string program_path();
std::string built_file(const std::string& name);  // its path, under build/

// A program under build/, such as "simt/titanite". In an `environment`, this word runs it instead of ./titanite.
std::string use_program(const std::string& name);

// More than one rank means mpirun. `environment` holds words like "NAME=value". ./titanite is shown no GPU,
// so that tests mean the same on every machine.
std::string shell_command(const Words& words, int ranks, const Words& environment);
Outcome attempt(const Words& words, int ranks = 1, const Words& environment = {});
Outcome succeed(const Words& words, int ranks = 1, const Words& environment = {});

// It must exit with status 2, and print one error that holds all the parts.
void check_refused(const Words& words, std::initializer_list<std::string> parts, int ranks = 1,
                   const Words& environment = {});

std::vector<Json> read_lines(const fs::path& path);

// Merges `changes` into a JSON file; a null removes a key.
void patch_json(const fs::path& path, const std::string& changes);

struct Weights {
    std::string dtype;
    std::vector<int64_t> shape;
    std::vector<float> values;

    bool operator==(const Weights&) const = default;
};
using WeightMap = std::map<std::string, Weights>;

WeightMap read_weights(const fs::path& file_or_folder);
void write_weights(const fs::path& file, const WeightMap& weights);

template <class Change>
void edit_weights(const fs::path& file, const Change& change) {
    WeightMap weights = read_weights(file.parent_path());
    change(weights);
    write_weights(file, weights);
}

}  // namespace titanite::test
