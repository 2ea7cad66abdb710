// Reading and writing safetensors, and refusing damaged files.
#include "core/safetensors.h"

#include "tests/support/scratch.h"

namespace titanite::test {
namespace {

std::string error_for(const std::string& header, size_t data_bytes) {
    const Scratch scratch;
    const uint64_t length = header.size();
    const std::string content =
        std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data_bytes, '\0');
    return input_error([&] { SafetensorsFile::open(scratch.write("w.safetensors", content)); });
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets) {
    return fmt::format(R"("{}": {{"dtype": "F32", "shape": {}, "data_offsets": {}}})", name, shape, offsets);
}

}  // namespace

TEST_CASE("safetensors: ranges of each type come back as they were written") {
    const Scratch scratch;
    const std::vector<float> values{1.5F, -0.25F, 3, 1024, 0};
    {
        const auto file =
            SafetensorsFile::create(scratch / "w", {{"a", {"BF16", {5}}}, {"b", {"F32", {1, 5}}}, {"c", {"F16", {5}}}});
        for (const char* name : {"a", "b", "c"}) {
            file.write(name, 2, std::span(values).subspan(2));
            file.write(name, 0, std::span(values).first(2));
        }
    }
    const SafetensorsFile file = SafetensorsFile::open(scratch / "w");
    CHECK(file.tensors().at("b").offset % 4 == 0);
    for (const char* name : {"a", "b", "c"}) {
        std::vector<float> middle(3);
        file.read(name, 1, middle);
        CHECK(middle == std::vector<float>{-0.25F, 3, 1024});
    }
}

TEST_CASE("safetensors: a cut or inconsistent file is refused, with the cause") {
    const std::string a = entry("a", "[2]", "[0, 8]");
    CHECK(error_for("{" + a + "}", 8) == "no error");
    check_mentions(error_for("{" + a + "}", 7), {"w.safetensors", "cut off"});
    check_mentions(error_for("{" + a + "}", 9), {"too long"});
    check_mentions(error_for("{" + a, 8), {"not a JSON object"});
    check_mentions(error_for("{" + a + "," + entry("b", "[2]", "[4, 12]") + "}", 12), {"tensor b overlaps"});
    check_mentions(error_for("{" + a + "," + entry("b", "[2]", "[12, 20]") + "}", 20), {"tensor b leaves a gap"});
    check_mentions(error_for("{" + entry("a", "[3]", "[0, 8]") + "}", 8), {"tensor a has 8 bytes"});
    check_mentions(error_for("{" + entry("a", "[4294967296, 4294967296]", "[0, 0]") + "}", 0),
                   {"tensor a has 0 bytes"});
    check_mentions(error_for("{" + entry("a", "[-2]", "[0, 8]") + "}", 8), {"tensor a needs"});
    check_mentions(error_for(R"({"a": 3})", 0), {"tensor a needs"});
}

TEST_CASE("safetensors: what a failed download leaves is named") {
    const Scratch scratch;
    const auto error = [&](const std::string& content) {
        return input_error([&] { SafetensorsFile::open(scratch.write("w", content)); });
    };
    check_mentions(error(""), {"cut off"});
    check_mentions(error("version https://git-lfs.github.com/spec/v1\n"), {"git lfs pull"});
    check_mentions(error("<!DOCTYPE html><html>"), {"not a safetensors file"});
}

}  // namespace titanite::test
