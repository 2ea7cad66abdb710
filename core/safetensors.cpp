#include "core/safetensors.h"

#include <fmt/ranges.h>
#include <immintrin.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/dtype.h"
#include "core/error.h"
#include "core/extent.h"

namespace titanite {
namespace {

constexpr int64_t longest_header = 100'000'000;  // the format's own limit

// 0 for a type that the format does not have.
int64_t element_bytes(const std::string& dtype) {
    static const std::map<std::string, int64_t> sizes{
        {"F64", 8}, {"I64", 8}, {"U64", 8}, {"F32", 4}, {"I32", 4},  {"U32", 4},     {"BF16", 2},   {"F16", 2},
        {"I16", 2}, {"U16", 2}, {"I8", 1},  {"U8", 1},  {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}};
    return sizes.contains(dtype) ? sizes.at(dtype) : 0;
}

nlohmann::json read_header(const File& file, int64_t& data_start) {
    const std::string place = file.path().string();
    std::string opening(std::min<int64_t>(file.size(), 16), '\0');
    file.read(0, opening.data(), std::ssize(opening));
    if (opening == "version https://") throw InputError("{}: this is a Git LFS pointer; run `git lfs pull`", place);

    uint64_t length = 0;
    file.read(0, &length, sizeof length);
    if (length > longest_header) throw InputError("{}: not a safetensors file: its header's length is absurd", place);
    data_start = static_cast<int64_t>(sizeof length + length);
    if (data_start > file.size()) throw InputError("{}: cut off inside its header; download or copy it again", place);
    std::string text(length, '\0');
    file.read(sizeof length, text.data(), std::ssize(text));
    nlohmann::json header = nlohmann::json::parse(text, nullptr, false);
    if (!header.is_object()) throw InputError("{}: not a safetensors file: its header is not a JSON object", place);
    return header;
}

StoredTensor parse_entry(const nlohmann::json& entry, int64_t data_start, const std::string& place) {
    const auto has_counts = [&](const char* key) {
        return entry.contains(key) && entry[key].is_array() &&
               std::all_of(entry[key].begin(), entry[key].end(),
                           [](const auto& value) { return value.is_number_unsigned() && value < (uint64_t{1} << 56); });
    };
    if (!has_counts("shape") || !has_counts("data_offsets") || entry["data_offsets"].size() != 2 ||
        !entry.contains("dtype") || !entry["dtype"].is_string()) {
        throw InputError("{} needs a dtype, a shape and two data_offsets; the header is damaged", place);
    }
    const int64_t first = entry["data_offsets"][0];
    const int64_t end = entry["data_offsets"][1];
    StoredTensor tensor{entry["dtype"], entry["shape"], data_start + first};
    int64_t bytes = element_bytes(tensor.dtype);
    if (bytes == 0) throw InputError("{} has the unknown type {:.20}", place, tensor.dtype);
    bool overflow = false;
    for (const int64_t extent : tensor.shape) overflow |= __builtin_mul_overflow(bytes, extent, &bytes);
    if (overflow || bytes != end - first) {
        throw InputError("{} has {} bytes, which does not fit {} of shape {}; the header is damaged", place,
                         end - first, tensor.dtype, tensor.shape);
    }
    return tensor;
}

// The tensors must cover the rest of the file, with no gap and no overlap.
void check_coverage(const File& file, const SafetensorsFile::Tensors& tensors, int64_t data_start) {
    std::vector<std::tuple<int64_t, int64_t, std::string>> spans;
    spans.reserve(tensors.size());
    for (const auto& [name, tensor] : tensors) spans.emplace_back(tensor.offset, tensor.bytes(), name);
    std::sort(spans.begin(), spans.end());
    int64_t end = data_start;
    for (const auto& [offset, bytes, name] : spans) {
        if (offset != end) {
            throw InputError("{}: tensor {} {} the one before it; the header is damaged", file.path().string(), name,
                             offset < end ? "overlaps" : "leaves a gap after");
        }
        end += bytes;
    }
    if (end != file.size()) {
        throw InputError("{}: {}: it has {} bytes and its header describes {}; download or copy it again",
                         file.path().string(), end > file.size() ? "cut off" : "too long", file.size(), end);
    }
}

}  // namespace

int64_t StoredTensor::size() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int64_t StoredTensor::bytes() const { return size() * element_bytes(dtype); }

void round_as_stored(const std::string& dtype, std::span<float> values) {
    if (dtype == "BF16") {
#pragma omp simd
        for (int64_t i = 0; i < std::ssize(values); i++) values[i] = widen(narrow<Bf16>(values[i]));
    } else if (dtype == "F16") {
        for (float& value : values) value = _cvtsh_ss(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT));
    }
}

bool all_finite(std::span<const float> values) {
    constexpr uint32_t exponent = 0x7f800000;
    uint32_t highest = 0;
#pragma omp simd reduction(max : highest)
    for (int64_t i = 0; i < std::ssize(values); i++) {
        const uint32_t own = std::bit_cast<uint32_t>(values[i]) & exponent;
        highest = own > highest ? own : highest;
    }
    return highest != exponent;
}

SafetensorsFile SafetensorsFile::open(const fs::path& path) {
    File file = File::open(path);
    int64_t data_start = 0;
    const nlohmann::json header = read_header(file, data_start);
    Tensors tensors;
    for (const auto& item : header.items()) {
        if (item.key() == "__metadata__") continue;
        tensors[item.key()] = parse_entry(item.value(), data_start, path.string() + ": tensor " + item.key());
    }
    check_coverage(file, tensors, data_start);
    return {std::move(file), std::move(tensors)};
}

SafetensorsFile SafetensorsFile::create(const fs::path& path, Tensors tensors) {
    nlohmann::json header{{"__metadata__", {{"format", "pt"}}}};
    int64_t end = 0;
    for (const int64_t width : {4, 2}) {  // wider types first, so that each tensor is aligned to its own
        for (auto& [name, tensor] : tensors) {
            EXPECT(tensor.is_float());
            if (element_bytes(tensor.dtype) != width) continue;
            tensor.offset = std::exchange(end, end + tensor.bytes());
            header[name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {tensor.offset, end}}};
        }
    }
    std::string text = header.dump();
    const int64_t length = round_up(std::ssize(text), 8);
    text.resize(length, ' ');
    for (auto& [name, tensor] : tensors) tensor.offset += 8 + length;
    File file = File::create(path);
    file.write(0, &length, 8);
    file.write(8, text.data(), length);
    return {std::move(file), std::move(tensors)};
}

void SafetensorsFile::rename(const std::function<std::string(const std::string&)>& name_for) {
    for (auto& [name, tensor] : std::exchange(tensors_, {})) {
        if (!tensors_.emplace(name_for(name), std::move(tensor)).second)
            throw InputError("{}: it has the tensor {} under two names", file_.path().string(), name_for(name));
    }
}

void SafetensorsFile::read(const std::string& name, int64_t first, std::span<float> values) const {
    const StoredTensor& tensor = tensors_.at(name);
    const int64_t count = std::ssize(values);
    EXPECT(tensor.is_float() && first + count <= tensor.size());
    if (tensor.dtype == "F32") return file_.read(tensor.offset + 4 * first, values.data(), 4 * count);
    std::vector<uint16_t> halves(count);
    file_.read(tensor.offset + 2 * first, halves.data(), 2 * count);
    if (tensor.dtype == "BF16") {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) values[i] = widen(Bf16{halves[i]});
    } else {
        std::transform(halves.begin(), halves.end(), values.begin(), [](uint16_t x) { return _cvtsh_ss(x); });
    }
}

void SafetensorsFile::write(const std::string& name, int64_t first, std::span<const float> values) const {
    const StoredTensor& tensor = tensors_.at(name);
    const int64_t count = std::ssize(values);
    EXPECT(first + count <= tensor.size());
    if (tensor.dtype == "F32") return file_.write(tensor.offset + 4 * first, values.data(), 4 * count);
    std::vector<uint16_t> halves(count);
    if (tensor.dtype == "BF16") {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) halves[i] = static_cast<uint16_t>(narrow<Bf16>(values[i]));
    } else {
        std::transform(values.begin(), values.end(), halves.begin(),
                       [](float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); });
    }
    file_.write(tensor.offset + 2 * first, halves.data(), 2 * count);
}

}  // namespace titanite
