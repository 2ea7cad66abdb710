// --version, `make install`, and the archive that `make dist` writes.
#include <fmt/format.h>

#include "kernels/device.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

// What it prints. It must succeed.
std::string shell_output(const std::string& script) {
    return succeed({"-ec", script}, 1, {"TITANITE=sh", "MAKEFLAGS=", "MAKELEVEL=0"}).out;
}

void check_installed(const fs::path& prefix) {
    const fs::path program = prefix / "bin/titanite";
    ReferenceCase("vl-moe").check_training(2, {"--device", "cpu"}, {"TITANITE=" + program.string()});
    CHECK(shell_output(fmt::format("'{}/lib/titanite/read_table' '{}'", prefix.string(),
                                   fixture("datasets/hub.parquet").string()))
              .find("Question 2?") != std::string::npos);
    for (const char* name : {"README.md", "LICENSE", "docs/training.md", "examples/8b.toml", "scripts/train.sbatch"})
        CHECK(read_file(prefix / "share/doc/titanite" / name) == read_file(name));
}

struct UnpackedArchive {
    UnpackedArchive() {
        const char* archive = std::getenv("TITANITE_ARCHIVE");
        REQUIRE_MESSAGE(archive != nullptr, "`make test-dist` runs this");
        shell_output(fmt::format("tar xf '{}' -C '{}'", archive, scratch.path().string()));
        top = scratch / fs::path(archive).stem().stem();
        program = top / "bin/titanite";
        REQUIRE(std::distance(fs::directory_iterator(scratch.path()), {}) == 1);
    }

    Scratch scratch;
    fs::path top;
    std::string program;
};

}  // namespace

TEST_CASE("version: names the back ends, the commit and the libraries, once") {
    const std::string text = succeed({"--version"}, 2).out;
    CHECK(text.starts_with(built_with_cuda ? "titanite 0.1.0 (CPU, CUDA)\n" : "titanite 0.1.0 (CPU)\n"));
    CHECK(text.rfind("titanite ") == 0);
    check_mentions(text,
                   {"\nMPI: Open MPI v", "\noneDNN: ", "\nlibpng: " + shell_output("pkg-config --modversion libpng"),
                    "\nlibwebp: " + shell_output("pkg-config --modversion libwebp"),
                    "\nlibjpeg-turbo: " + shell_output("pkg-config --modversion libjpeg"),
                    "\nfmt: " + shell_output("pkg-config --modversion fmt")});
    CHECK((text.find("\ncuDNN: 9.") != std::string::npos) == built_with_cuda);
    CHECK(text.find("\ncommit: ") != std::string::npos);
}

TEST_CASE("version: the commit is known in a clone, and in what git archive makes of it") {
    const Scratch scratch;
    const Words lines = words_of(shell_output("cp --parents .gitattributes scripts/commit " + scratch.path().string() +
                                              " && cd " + scratch.path().string() + R"(
        unset GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE
        export GIT_CONFIG_GLOBAL=/dev/null
        git init --quiet && git add . && git -c user.name=a -c user.email=a@example.com commit --quiet --message a
        git rev-parse --short=12 HEAD
        scripts/commit
        git archive --prefix exported/ HEAD | tar x && (cd exported && scripts/commit)
        mkdir copied && cp -R scripts copied && (cd copied && scripts/commit)
        echo >> .gitattributes && scripts/commit)"));
    const std::string& commit = lines.at(0);
    const Words expected{commit, commit, commit, "unknown", commit + ",", "with", "changes"};
    // A copy that was itself exported has its own commit written in.
    if (read_file("scripts/commit").find("Format:%H") != std::string::npos)
        CHECK(lines == expected);
    else
        CHECK(lines.at(1).size() == commit.size());
}

TEST_CASE("install: the copy trains on 2 ranks, and uninstall takes away only its own") {
    const Scratch scratch;
    const fs::path prefix = scratch / "opt/a b";
    scratch.write(prefix / "bin/other", "");
    const std::string make =
        fmt::format("make --assume-old=all BUILD='{0}/build' PROGRAM='{1}' DESTDIR='{0}' PREFIX='/opt/a b' ",
                    scratch.path().string(), program_path());
    shell_output(make + "install");
    check_installed(prefix);
    shell_output(make + "uninstall");
    CHECK(shell_output("cd '" + prefix.string() + "' && find . -type f") == "./bin/other\n");
}

TEST_CASE_FIXTURE(UnpackedArchive, "archive: trains on 2 ranks, with its own libraries" * doctest::skip()) {
    check_installed(top);
    check_mentions(shell_output("ldd " + program),
                   {top / "bin/../lib/titanite/libdnnl.so", top / "bin/../lib/titanite/libgomp.so"});
    CHECK(shell_output("ldd " + program + " | grep libmpi").find(top) == std::string::npos);
    CHECK(read_file(program).find(fs::current_path().string() + "/") == std::string::npos);
    CHECK(fs::exists(top / "share/doc/titanite/licences/libexif12"));
}

TEST_CASE_FIXTURE(UnpackedArchive, "archive: needs nothing newer than AVX2" * doctest::skip()) {
    CHECK(shell_output("objdump -d " + program +
                       " | awk '/%ymm/ { avx = 1 } /%zmm|%k[0-7]/ { n++ } END { print avx, n + 0 }'") == "1 0\n");
    // The libraries choose their code as they run, and an instruction that this processor lacks would end the run.
    const fs::path on_haswell =
        scratch.write("on-haswell", "#!/bin/sh\nexec qemu-x86_64 -cpu Haswell " + program + " \"$@\"\n");
    fs::permissions(on_haswell, fs::perms::owner_all);
    for (const char* dtype : {"fp32", "bf16"}) {
        ReferenceCase("vl-dense")
            .check_first_steps(1, 1, {"--dtype", dtype, "--device", "cpu", "--threads", "1", "--max-memory", "0.5"},
                               {"TITANITE=" + on_haswell.string()});
    }
}

}  // namespace titanite::test
