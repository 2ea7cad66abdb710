#include "commands/flags/config_file.h"

#include <fmt/format.h>
#include <glob.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "core/checksum.h"
#include "core/error.h"

namespace titanite {
namespace {

constexpr int64_t longest_file = 16 << 20;
constexpr std::string_view heading = "# To repeat this run: titanite train --config THIS_FILE --out ANOTHER_FOLDER\n";
constexpr std::string_view checksum_label = "# By this a run tells whether the file has been edited: ";

std::string sealed(const std::string& text) {
    return fmt::format("{}{}{}\n", text, checksum_label, Checksum().add(text).text());
}

std::string word_of(const toml::node& node, const std::string& place) {
    if (const auto* text = node.as_string()) return text->get();
    if (const auto* whole = node.as_integer()) return fmt::to_string(whole->get());
    if (const auto* number = node.as_floating_point()) return fmt::to_string(number->get());  // 1e3 becomes 1000
    if (const auto* truth = node.as_boolean()) return fmt::to_string(truth->get());
    throw InputError(
        "{} must be a number, true, false, text in quotes, or a list of those. Keys stand at the top, under no "
        "[section]",
        place);
}

std::string toml_value(const Flag& flag, std::string word) {
    const bool is_number = flag.range.most > flag.range.least;
    if (is_number || flag.is_switch()) return word;
    if (flag.is_path() && fs::exists(word)) word = fs::absolute(word);
    std::ostringstream quoted;
    quoted << toml::toml_formatter(toml::value(word), toml::format_flags::allow_unicode_strings);
    return quoted.str();
}

}  // namespace

std::vector<ConfigEntry> read_config_file(const fs::path& path) {
    if (File::open(path).size() > longest_file)
        throw InputError("{}: over 16 MiB, so not a file of flags", path.string());
    const std::string text = read_file(path);
    if (text.find('\0') != std::string::npos)
        throw InputError("{}: this is UTF-16 or not text; save it as UTF-8", path.string());
    toml::table table;
    try {
        table = toml::parse(text);
    } catch (const toml::parse_error& error) {
        throw InputError("{}:{}: not valid TOML: {}. Lines look like `steps = 100` or `data = [\"a.jsonl\"]`",
                         path.string(), error.source().begin.line, error.description());
    }
    std::vector<ConfigEntry> entries;
    for (const auto& [key, node] : table) {
        ConfigEntry entry{std::string(key.str()),
                          {},
                          fmt::format("{}:{}: {:.80}", path.string(), node.source().begin.line, key.str())};
        std::replace(entry.name.begin(), entry.name.end(), '_', '-');
        if (std::any_of(entries.begin(), entries.end(),
                        [&](const ConfigEntry& other) { return other.name == entry.name; })) {
            throw InputError("{} is given twice, in two spellings", entry.place);
        }
        if (const toml::array* list = node.as_array()) {
            for (const toml::node& element : *list) entry.words.push_back(word_of(element, entry.place));
        } else {
            entry.words.push_back(word_of(node, entry.place));
        }
        entries.push_back(std::move(entry));
    }
    return entries;
}

std::string expand_home(const std::string& path) {
    if (!path.starts_with('~')) return path;
    std::string head = path.substr(0, path.find('/'));
    const std::string rest = path.substr(head.size());
    glob_t found{};
    if (glob(head.c_str(), GLOB_TILDE_CHECK, nullptr, &found) == 0) head = found.gl_pathv[0];
    globfree(&found);
    return head + rest;
}

bool is_written_by_a_run(const fs::path& path) { return read_file(path).starts_with(heading); }

bool is_as_a_run_wrote_it(const fs::path& path) {
    const std::string text = read_file(path);
    return text == sealed(text.substr(0, text.rfind(checksum_label)));
}

std::string config_file_text(Settings settings) {
    // These are about one attempt, not about the run.
    settings.run.resume = false;
    settings.watch = {};
    std::string text(heading);
    for (const Flag& flag : flags_of(settings)) {
        std::vector<std::string> values = flag.words();
        if (!flag.belongs_to(settings.command) || values.empty()) continue;
        for (std::string& value : values) value = toml_value(flag, value);
        text += fmt::format("{} = {}\n", flag.name,
                            flag.is_list() ? fmt::format("[{}]", fmt::join(values, ", ")) : values[0]);
    }
    return sealed(text);
}

}  // namespace titanite
