// The state of training, as one safetensors file for each rank. docs/checkpoints.md describes the format.
//
// An entry is a rectangle of one trained tensor, named "TENSOR@ROW,COLUMN" after its first element, with the shape
// (planes, rows, columns). The planes are the master weights and Adam's two moments, unless the name goes on to list
// others, as in "TENSOR@0,0:master:momentum". Nothing in it tells of the layout that wrote it.
// A state that has one number for each row is a tensor of one column, "TENSOR.STATE", with that state as its one plane.
#pragma once

#include <cstdlib>
#include <stop_token>

#include "model/io/manifest.h"
#include "model/io/slices.h"
#include "parallel/optim/state.h"

namespace titanite {

// What this rank saves: its shards, of which it has the first copy.
class StateWriter {
public:
    StateWriter(Model& model, std::span<const ShardState> states);

    int64_t bytes() const { return 4 * elements_; }

    // After this the model may change, and any thread may write. Without it, write() reads from the device.
    bool take_snapshot();  // false if the host has no memory for it, or should not be asked to
    FileRecord write(const fs::path& path, const std::stop_token& stop) const;

private:
    struct Entry {
        std::vector<int64_t> shape;
        std::vector<Tensor> planes;
    };

    Device& device_;
    std::map<std::string, Entry> entries_;  // in the file's order
    int64_t elements_ = 0;
    bool has_tables_ = false;  // which are made as large as memory allows
    std::unique_ptr<float, void (*)(void*)> snapshot_{nullptr, std::free};
};

class StateReader {
public:
    // Reads the headers.
    explicit StateReader(const Manifest& manifest);

    bool has(const std::string& tensor) const { return entries_.contains(tensor); }
    void read(const Chunk& chunk, const std::string& state, std::span<float> values);

private:
    struct Entry {
        Extent rows;
        Extent columns;
        size_t file;
        int64_t offset;
        std::vector<std::string> planes;
    };

    const File& open(size_t file);

    fs::path folder_;
    std::vector<fs::path> paths_;
    std::map<size_t, File> open_;
    std::map<std::string, std::vector<Entry>> entries_;
};

// Each rank reads only its own shards. Tensors that are not trained keep the values that they have.
void load_shards(Model& model, std::span<const ShardState> states, const Manifest& manifest);

}  // namespace titanite
