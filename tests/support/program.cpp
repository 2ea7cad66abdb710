#include "tests/support/program.h"

#include <sys/wait.h>

#include <iterator>
#include <sstream>

#include "core/safetensors.h"

namespace titanite::test {
namespace {

std::string shell_word(const std::string& word) {
    std::string result = " '";
    for (const char letter : word) result += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
    return result + "'";
}

std::vector<Json> parse_lines(const std::string& text) {
    std::vector<Json> lines;
    std::istringstream stream(text);
    for (std::string line; std::getline(stream, line);) lines.push_back(Json::parse(line));
    return lines;
}

std::string from_environment(const char* name, const char* otherwise) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : otherwise;
}

const std::string program_key = "TITANITE=";

}  // namespace

std::string program_path() { return from_environment("TITANITE", "./titanite"); }

std::string built_file(const std::string& name) { return from_environment("TITANITE_BUILD", "build") + "/" + name; }
std::string use_program(const std::string& name) { return program_key + built_file(name); }

Words words_of(const std::string& text) {
    std::istringstream stream(text);
    return {std::istream_iterator<std::string>(stream), {}};
}

Words operator+(Words a, const Words& b) {
    a.insert(a.end(), b.begin(), b.end());
    return a;
}

std::vector<Json> Outcome::json_lines() const { return parse_lines(out); }

std::vector<Json> read_lines(const fs::path& path) { return parse_lines(read_file(path)); }

std::string shell_command(const Words& words, int ranks, const Words& environment) {
    const Words mpirun{"OMPI_ALLOW_RUN_AS_ROOT=1",
                       "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
                       "OMPI_MCA_pml=ob1",
                       "OMPI_MCA_btl=self,vader",
                       "OMPI_MCA_plm_rsh_agent=false",
                       "OMPI_MCA_orte_execute_quiet=1",
                       "ASAN_OPTIONS=detect_leaks=0",
                       "mpirun",
                       "--oversubscribe",
                       "--bind-to",
                       "none",
                       "-np",
                       std::to_string(ranks)};
    std::string program = program_path();
    Words gpus{"CUDA_VISIBLE_DEVICES="};
    for (const std::string& word : environment) {
        if (!word.starts_with(program_key)) continue;
        program = word.substr(program_key.size());
        gpus = {"--unset=CUDA_VISIBLE_DEVICES"};
    }
    std::string command = "env";
    for (const std::string& word : gpus + environment + (ranks > 1 ? mpirun : Words()) + Words{program} + words) {
        command += shell_word(word);
    }
    return command;
}

Outcome attempt(const Words& words, int ranks, const Words& environment) {
    const Scratch scratch;
    const std::string command = "timeout --kill-after=10 300 " + shell_command(words, ranks, environment);
    const int status = std::system(
        (command + " < /dev/null >" + shell_word(scratch / "out") + " 2>" + shell_word(scratch / "errors")).c_str());
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(scratch / "out"), read_file(scratch / "errors")};
}

Outcome succeed(const Words& words, int ranks, const Words& environment) {
    Outcome outcome = attempt(words, ranks, environment);
    REQUIRE_MESSAGE(outcome.status == 0, outcome.errors);
    return outcome;
}

void check_refused(const Words& words, std::initializer_list<std::string> parts, int ranks, const Words& environment) {
    const Outcome outcome = attempt(words, ranks, environment);
    CHECK_MESSAGE(outcome.status == 2, outcome.errors);
    CHECK_MESSAGE(outcome.errors.find("error: ") == outcome.errors.rfind("error: "), outcome.errors);
    check_mentions(outcome.errors, parts);
}

void patch_json(const fs::path& path, const std::string& changes) {
    Json document = read_json(path);
    document.merge_patch(Json::parse(changes));
    write_json(path, document);
}

WeightMap read_weights(const fs::path& file_or_folder) {
    WeightMap weights;
    if (fs::is_directory(file_or_folder)) {
        for (const fs::directory_entry& entry : fs::directory_iterator(file_or_folder)) {
            if (entry.path().extension() == ".safetensors") weights.merge(read_weights(entry.path()));
        }
        return weights;
    }
    const SafetensorsFile file = SafetensorsFile::open(file_or_folder);
    for (const auto& [name, tensor] : file.tensors()) {
        weights[name] = {tensor.dtype, tensor.shape, std::vector<float>(tensor.size())};
        file.read(name, 0, weights[name].values);
    }
    return weights;
}

void write_weights(const fs::path& file, const WeightMap& weights) {
    SafetensorsFile::Tensors tensors;
    for (const auto& [name, tensor] : weights) tensors[name] = {tensor.dtype, tensor.shape};
    const SafetensorsFile written = SafetensorsFile::create(file, tensors);
    for (const auto& [name, tensor] : weights) written.write(name, 0, tensor.values);
}

}  // namespace titanite::test
