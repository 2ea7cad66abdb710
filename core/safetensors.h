// The safetensors format: 8 bytes of header length, a JSON header, then every tensor's bytes end to end.
// Tensors are read and written a range at a time, so no file is ever held whole.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/files.h"

namespace titanite {

struct StoredTensor {
    std::string dtype;  // as the format spells it; "F32", "BF16" and "F16" can be read and written
    std::vector<int64_t> shape;
    int64_t offset = 0;  // from the start of the file

    int64_t size() const;
    int64_t bytes() const;
    bool is_float() const { return dtype == "F32" || dtype == "BF16" || dtype == "F16"; }
};

// Gives each value what a tensor of that type would hold of it.
void round_as_stored(const std::string& dtype, std::span<float> values);

bool all_finite(std::span<const float> values);

class SafetensorsFile {
public:
    using Tensors = std::map<std::string, StoredTensor>;

    // Checks that the header is whole and agrees with the file's length.
    static SafetensorsFile open(const fs::path& path);
    // Writes the header. Offsets are chosen here.
    static SafetensorsFile create(const fs::path& path, Tensors tensors);

    const File& file() const { return file_; }
    const Tensors& tensors() const { return tensors_; }

    // From here on, the tensors have the names that `name_for` makes of those in the file.
    void rename(const std::function<std::string(const std::string&)>& name_for);

    // From element `first` on, converting to or from float.
    void read(const std::string& name, int64_t first, std::span<float> values) const;
    void write(const std::string& name, int64_t first, std::span<const float> values) const;

private:
    SafetensorsFile(File file, Tensors tensors) : file_(std::move(file)), tensors_(std::move(tensors)) {}

    File file_;
    Tensors tensors_;
};

}  // namespace titanite
