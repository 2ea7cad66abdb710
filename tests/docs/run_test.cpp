// Runs each page's commands in their order, as a reader would, in a folder that looks like a built checkout.
#include <algorithm>

#include "tests/docs/page.h"

namespace titanite::test {
namespace {

// make is left out: it is what runs these tests. mpirun must work as root, on one core, and without a network.
constexpr const char* shell_preamble = R"(set -e -o pipefail
make() { :; }
export PATH=$PWD:$PATH HF_HOME=$PWD/no-models ASAN_OPTIONS=detect_leaks=0
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
export OMPI_MCA_plm_rsh_agent=false OMPI_MCA_rmaps_base_oversubscribe=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
)";

fs::path emulator_folder() { return fs::absolute(use_program("simt").substr(sizeof "TITANITE")); }

// Only the project's own names are linked, or a page's commands could write into a reader's runs/ or models/.
void imitate_checkout(const fs::path& folder) {
    fs::create_directories(folder / "build");
    for (const std::string& name : words_of("Makefile README.md commands core data docs examples kernels model "
                                            "parallel peers scripts tests train.cu")) {
        fs::create_symlink(fs::absolute(name), folder / name);
    }
    fs::create_symlink(fs::absolute(program_path()), folder / "titanite");
    fs::create_symlink(emulator_folder(), folder / "build/simt");
}

bool uses_emulator(const CodeBlock& block) {
    return std::any_of(block.lines.begin(), block.lines.end(),
                       [](const std::string& line) { return line.find("build/simt/") != std::string::npos; });
}

bool can_run(const CodeBlock& block) {
#ifndef TITANITE_CUDA
    if (uses_emulator(block)) return false;
#endif
    return !block.commands().empty() && block.marks("not run").empty();
}

// A block's output goes to the file LINE in `logs`, and LINE.done says that it succeeded.
std::string script_of(const Page& page, const fs::path& logs) {
    std::string script = shell_preamble;
    for (const CodeBlock& block : page.blocks) {
        const std::string log = logs / std::to_string(block.line);
        script += "exec > '" + log + "' 2>&1\n";
        script += uses_emulator(block) ? "unset CUDA_VISIBLE_DEVICES\n" : "export CUDA_VISIBLE_DEVICES=\n";
        for (const std::string& line : block.marks("first") + (can_run(block) ? block.commands() : Words()))
            script += line + "\n";
        script += "[ $? = 0 ] || exit 1\n";  // -e lets `false && true` pass
        script += "touch '" + log + ".done'\n";
    }
    return script;
}

Words failed_commands(const Page& page) {
    const Scratch scratch;
    imitate_checkout(scratch / "checkout");
    scratch.write("script", script_of(page, scratch.path()));
    const std::string command =
        "cd '" + scratch.path().string() + "/checkout' && timeout --kill-after=10 300 bash ../script < /dev/null";
    const int status = std::system(command.c_str());

    Words faults;
    for (const CodeBlock& block : page.blocks) {
        const std::string log = scratch / std::to_string(block.line);
        const std::string printed = read_file(log);
        if (!fs::exists(log + ".done")) return faults + Words{page.place(block.line) + "this failed:\n" + printed};
        const std::string line = can_run(block) ? first_misquoted(block.output(), lines_of(printed)) : "";
        if (!line.empty())
            faults.push_back(
                page.place(block.line).append("\"").append(line).append("\" is not in:\n").append(printed));
    }
    CHECK(status == 0);
    return faults;
}

}  // namespace

TEST_CASE("docs: running the commands succeeds, and prints what is shown") {
    for (const Page& page : manual_pages()) check_no_faults(failed_commands(page));
}

TEST_CASE("docs: running finds a command that fails, and output that differs") {
    const Scratch scratch;
    const Page page(scratch.write("a.md", R"(<!-- not run: it would fail -->
```sh
false
```
<!-- first: echo 'took 12 s' > given -->
```console
$ cat \
    given
took  … s
```
```console
$ echo 85%
86%
```
```sh
cat absent 2> /dev/null | sort && true
```
)"));
    CHECK(failed_commands(page) ==
          Words{page.place(11) + "\"86%\" is not in:\n85%\n", page.place(15) + "this failed:\n"});
}

}  // namespace titanite::test
