// Every command, flag, make target and make variable that the manual names exists, even where it cannot be run.
#include <algorithm>

#include "tests/docs/page.h"

namespace titanite::test {
namespace {

// Enough of the shell's grammar to tell commands and their words apart.
std::vector<Words> split_commands(const std::string& script) {
    std::vector<Words> commands(1);
    std::string word;
    const std::string text = script + "\n";
    for (size_t at = 0; at < text.size(); at++) {
        const char letter = text[at];
        if (letter == '\\') {
            at++;
        } else if (letter == '#' && word.empty()) {
            at = text.find('\n', at) - 1;
        } else if ((letter == '\'' || letter == '"') && text.find(letter, at + 1) != std::string::npos) {
            at = text.find(letter, at + 1);
            word += "QUOTED";
        } else if (std::string_view(" \n;&|<>()").find(letter) == std::string::npos) {
            word += letter;
        } else {
            if (!word.empty()) commands.back().push_back(std::exchange(word, ""));
            if (letter != ' ') commands.emplace_back();
        }
    }
    return commands;
}

class Vocabulary {
public:
    Vocabulary() {
        const Words help = lines_of(succeed({"--help"}).out);
        for (auto line = std::find(help.begin(), help.end(), "Subcommands:"); line != help.end(); ++line) {
            if (line->starts_with("  ") && (*line)[2] != ' ') read_flags(words_of(*line)[0]);
        }
        read_makefile("Makefile");
        for (const char* folder : {"kernels", "scripts", "tests"}) {
            for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
                if (entry.path().extension() == ".mk") read_makefile(entry.path());
            }
        }
    }

    Words unknown_in(const Page& page) const {
        Words faults;
        const auto look = [&](int line, const std::string& script) {
            for (const Words& command : split_commands(script)) {
                for (const std::string& fault : unknown_in(command)) faults.push_back(page.place(line) + fault);
            }
        };
        for (const CodeSpan& span : page.spans) look(span.line, span.text);
        for (const CodeBlock& block : page.blocks) {
            std::string script;
            for (const std::string& line : block.commands()) script += line + "\n";
            look(block.line, script);
        }
        return faults;
    }

private:
    void read_flags(const std::string& command) {
        flags_[command].insert("--help");
        for (const std::string& line : lines_of(succeed({command, "--help"}).out)) {
            if (line.starts_with("  --")) flags_[command].insert(words_of(line)[0]);
        }
    }

    // Their text is read, since make itself knows only the targets that this machine can build.
    void read_makefile(const fs::path& path) {
        for (const std::string& line : lines_of(read_file(path))) {
            makefiles_ += line + "\n";
            if (!line.starts_with(".PHONY:")) continue;
            for (const std::string& word : words_of(line.substr(0, line.find('#')))) targets_.insert(word);
        }
    }

    // Words in capitals stand for any.
    static bool is_name(const std::string& word) { return std::islower(static_cast<unsigned char>(word[0])) != 0; }

    Words unknown_in(const Words& words) const {
        auto program =
            std::find_if(words.begin(), words.end(), [](const auto& word) { return word.find('=') == word.npos; });
        if (program == words.end()) return {};
        if (*program == "sudo" && program + 1 != words.end()) ++program;
        if (*program == "make") return unknown_to_make({program + 1, words.end()});
        const auto is_ours = [](const fs::path& word) { return word.filename() == "titanite"; };
        if (program->ends_with("mpirun") || *program == "srun") program = std::find_if(program, words.end(), is_ours);
        if (program == words.end() || !is_ours(*program)) return {};
        return unknown_to_titanite({program + 1, words.end()});
    }

    Words unknown_to_make(const Words& words) const {
        Words faults;
        for (const std::string& word : words) {
            const std::string name = word.substr(0, word.find('='));
            if (name != word && makefiles_.find("$(" + name + ")") == std::string::npos)
                faults.push_back("make has no variable " + name);
            if (name == word && is_name(word) && !word.starts_with("build/") && !targets_.contains(word))
                faults.push_back("make has no target " + word);
        }
        return faults;
    }

    Words unknown_to_titanite(const Words& words) const {
        if (words.empty() || !is_name(words[0])) return {};
        if (!flags_.contains(words[0])) return {"titanite has no command " + words[0]};
        Words faults;
        for (const std::string& word : words) {
            if (word.starts_with("--") && !flags_.at(words[0]).contains(word.substr(0, word.find('='))))
                faults.push_back(words[0] + " has no flag " + word);
        }
        return faults;
    }

    std::map<std::string, std::set<std::string>> flags_;  // of each command
    std::set<std::string> targets_;
    std::string makefiles_;
};

}  // namespace

TEST_CASE("docs: commands, flags and make targets exist") {
    const Vocabulary vocabulary;
    for (const Page& page : manual_pages()) check_no_faults(vocabulary.unknown_in(page));
}

TEST_CASE("docs: commands, flags and make targets that do not exist are found") {
    const Scratch scratch;
    const Page page(scratch.write(
        "a.md", R"(`titanite trian`, `titanite COMMAND --help`, `make test TESTS='a b'`, `make tset TSETS=a`
<!-- not run: needs GPUs -->
```sh
A=1 mpirun -np 8 --bind-to none ./titanite generate --prompt 'a --b' \
    --tp 2 | sort --unique  # --c
```
)"));
    CHECK(Vocabulary().unknown_in(page) ==
          Words{page.place(1) + "titanite has no command trian", page.place(1) + "make has no target tset",
                page.place(1) + "make has no variable TSETS", page.place(3) + "generate has no flag --tp"});
}

}  // namespace titanite::test
