#include "model/weights.h"

#include <fmt/ranges.h>

#include <cstring>
#include <set>

#include "core/random.h"
#include "model/pieces.h"

namespace titanite {
namespace {

// Calls fill(param, piece, first element, values) for this rank's part of every piece, and stores the values.
template <class Fill>
void fill_shards(Model& model, const Fill& fill) {
    std::vector<float> values;
    for (ParamBuffer& buffer : model.parameters().buffers()) {
        for_each_piece(buffer, [&](const Param& param, const Piece& piece, Extent place) {
            for_each_chunk(piece, buffer.shard().within(place), [&](Extent chunk) {
                values.resize(chunk.count);
                fill(param, piece, chunk.first, std::span(values));
                buffer.write(place.first + chunk.first, values);
            });
        });
    }
}

void check_tensor(const Checkpoint& checkpoint, const std::string& name, const Piece& piece) {
    const StoredTensor& tensor = checkpoint.tensor(name);
    const std::string file = checkpoint.file_of(name).file().path().string();
    if (tensor.shape != stored_shape(piece)) {
        throw InputError("{}: tensor {} has shape {}, but config.json calls for {}", file, name, tensor.shape,
                         stored_shape(piece));
    }
    if (!tensor.is_float()) {
        throw InputError("{}: tensor {} is {}; use a checkpoint in F32, BF16 or F16", file, name, tensor.dtype);
    }
}

// The values are some rows of an (out, in) matrix, and so some columns of the stored one.
void read_transposed(const SafetensorsFile& file, const Piece& piece, int64_t first, std::span<float> values) {
    const int64_t rows = piece.shape[1];
    const int64_t columns = piece.shape[2];
    const int64_t matrix = first - first % (rows * columns);
    const int64_t start = first - matrix;
    const int64_t first_row = start / columns;
    const int64_t count = divide_up(start + std::ssize(values), columns) - first_row;
    std::vector<float> stored(columns * count);
    if (count == rows) {
        file.read(piece.name, matrix, stored);
    } else {
        for (int64_t column = 0; column < columns; column++) {
            file.read(piece.name, matrix + column * rows + first_row, std::span(stored).subspan(column * count, count));
        }
    }
    for (int64_t i = 0; i < std::ssize(values); i++)
        values[i] = stored[(start + i) % columns * count + (start + i) / columns - first_row];
}

// transformers would untie such a pair, against the config, so there is no safe guess.
void check_copy(const Checkpoint& checkpoint, const std::vector<std::string>& names, int64_t first,
                std::span<const float> values) {
    std::vector<float> copy(values.size());
    checkpoint.file_of(names[1]).read(names[1], first, copy);
    if (std::memcmp(copy.data(), values.data(), values.size_bytes()) != 0) {
        throw InputError("{}: config.json ties {} to {}, but they differ; set tie_word_embeddings to false",
                         checkpoint.folder().string(), names[1], names[0]);
    }
}

}  // namespace

void check_tensors(const ModelSpec& spec, const Checkpoint& checkpoint) {
    const std::unique_ptr<Device> device = Device::null();
    Group alone = Group::of_all(*device, nullptr, 1, 0);
    Model model(spec, alone);
    std::set<std::string> used;
    for (const ParamBuffer& buffer : model.parameters().buffers()) {
        for_each_piece(buffer, [&](const Param&, const Piece& piece, Extent) {
            for (const std::string& name : stored_names(piece, spec.config, &checkpoint)) {
                check_tensor(checkpoint, name, piece);
                used.insert(name);
            }
        });
    }
    for (const std::string& name : checkpoint.names()) {
        if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;  // old files store RoPE's table
        throw InputError("{}: tensor {} has no place in the model that config.json describes",
                         checkpoint.file_of(name).file().path().string(), name);
    }
}

void load_weights(Model& model, const Checkpoint& checkpoint) {
    fill_shards(model, [&](const Param&, const Piece& piece, int64_t first, std::span<float> values) {
        const std::vector<std::string> names = stored_names(piece, model.spec().config, &checkpoint);
        const SafetensorsFile& file = checkpoint.file_of(names[0]);
        if (piece.transposed) return read_transposed(file, piece, first, values);
        file.read(names[0], first, values);
        if (names.size() > 1) check_copy(checkpoint, names, first, values);
    });
}

void randomize_weights(Model& model, uint64_t seed) {
    fill_shards(model, [&](const Param& param, const Piece& piece, int64_t first, std::span<float> values) {
        const Random random(seed, piece.name);
        const int64_t count = std::ssize(values);
#pragma omp parallel for if (count > 4096)
        for (int64_t i = 0; i < count; i++)
            values[i] = param.init.mean + param.init.deviation * random.normal(first + i);
    });
}

}  // namespace titanite
