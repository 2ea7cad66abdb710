#include "model/io/slices.h"

#include <charconv>

namespace titanite {
namespace {

// The stored matrix has a row for each of our columns. Calls visit(first element in the file, how many) for each
// stretch of the file that the chunk covers, and returns the place in the chunk of every element of those in turn.
template <class Visit>
std::vector<int64_t> walk_transposed(const Chunk& chunk, const Visit& visit) {
    const int64_t rows = chunk.slice.shape[1];
    const int64_t columns = chunk.slice.shape[2];
    const int64_t first = chunk.slice.rows.first * columns + chunk.extent.first;
    const int64_t start = first % (rows * columns);  // in its matrix
    const bool whole = chunk.extent.count == rows * columns;
    std::vector<int64_t> places;
    for (int64_t column = 0; column < columns; column++) {
        const int64_t top = divide_up(start - column, columns);
        const int64_t bottom = divide_up(start + chunk.extent.count - column, columns);
        for (int64_t row = top; row < bottom; row++) places.push_back(row * columns + column - start);
        if (!whole && top < bottom) visit(first - start + column * rows + top, bottom - top);
    }
    if (whole) visit(first, rows * columns);
    return places;
}

void for_each_share(ParamBuffer& buffer, const std::function<void(const Chunk&)>& visit) {
    for (const Param& param : buffer.params()) {
        int64_t place = param.offset;
        for (const TensorSlice& slice : param.slices) {
            const Extent mine = buffer.shard().within({place, slice.size()});
            if (mine.count > 0) visit({buffer, param, slice, mine, place + mine.first});
            place += slice.size();
        }
    }
}

}  // namespace

void Chunk::for_each_run(const std::function<void(int64_t, Extent)>& visit) const {
    const int64_t width = slice.columns.count;
    const int64_t whole_width = slice.whole_columns();
    for (int64_t done = 0, count = 0; done < extent.count; done += count) {
        const int64_t row = (extent.first + done) / width;
        const int64_t column = (extent.first + done) % width;
        count = width == whole_width ? extent.count : std::min(extent.count - done, width - column);
        visit((slice.rows.first + row) * whole_width + slice.columns.first + column, {done, count});
    }
}

void Chunk::read(const SafetensorsFile& file, const std::string& name, std::span<float> values) const {
    if (!slice.transposed)
        return for_each_run(
            [&](int64_t first, Extent part) { file.read(name, first, values.subspan(part.first, part.count)); });
    std::vector<float> stored;
    const std::vector<int64_t> places = walk_transposed(*this, [&](int64_t first, int64_t count) {
        stored.resize(stored.size() + count);
        file.read(name, first, std::span(stored).last(count));
    });
    for (size_t i = 0; i < places.size(); i++) values[places[i]] = stored[i];
}

void Chunk::write(const SafetensorsFile& file, const std::string& name, std::span<const float> values) const {
    if (!slice.transposed)
        return for_each_run(
            [&](int64_t first, Extent part) { file.write(name, first, values.subspan(part.first, part.count)); });
    std::vector<Extent> stretches;
    std::vector<float> stored;
    for (const int64_t place : walk_transposed(*this, [&](int64_t first, int64_t count) {
             stretches.push_back({first, count});
         }))
        stored.push_back(values[place]);
    int64_t done = 0;
    for (const Extent& stretch : stretches) {
        file.write(name, stretch.first, std::span(stored).subspan(done, stretch.count));
        done += stretch.count;
    }
}

void for_each_chunk(ParamBuffer& buffer, const std::function<void(const Chunk&)>& visit) {
    for_each_share(buffer, [&](const Chunk& share) {
        const Extent mine = share.extent;
        const int64_t length = share.slice.transposed ? share.slice.matrix_size() : 1 << 18;
        for (int64_t first = mine.first, stop = 0; first < mine.end(); first = stop) {
            stop = std::min(mine.end(), (first / length + 1) * length);
            visit({buffer, share.param, share.slice, {first, stop - first}, share.in_buffer + first - mine.first});
        }
    });
}

void for_each_chunk(Model& model, const std::function<void(const Chunk&)>& visit) {
    for (ParamBuffer& buffer : model.parameters().buffers()) for_each_chunk(buffer, visit);
}

void for_each_share(Model& model, const std::function<void(const Chunk&)>& visit) {
    for (ParamBuffer& buffer : model.parameters().buffers()) for_each_share(buffer, visit);
}

bool is_linear(const TensorSlice& tensor) {
    const bool is_table = part_of(tensor.name) == ModelPart::embedding || tensor.name.ends_with(".pos_embed.weight");
    return (tensor.shape.size() == 2 && !is_table) || !stack_of(tensor.name).empty();
}

int64_t expert_of(const std::string& tensor) {
    constexpr std::string_view experts = ".experts.";
    int64_t expert = -1;
    if (const size_t at = tensor.find(experts); at != tensor.npos)
        std::from_chars(tensor.data() + at + experts.size(), tensor.data() + tensor.size(), expert);
    return expert;
}

int64_t row_in_stack(const TensorSlice& slice) {
    const int64_t expert = expert_of(slice.name);
    if (expert < 0) return 0;
    if (slice.name.ends_with(".down_proj.weight")) return expert * slice.shape[0];
    return (2 * expert + (slice.name.ends_with(".up_proj.weight") ? 1 : 0)) * slice.shape[0];
}

std::vector<TensorSlice> all_tensors(const ModelSpec& spec, bool adapters_too) {
    const std::unique_ptr<Device> device = Device::null();
    Mesh alone(*device);
    Model model(spec, alone);
    std::vector<TensorSlice> tensors;
    for (const ParamBuffer& buffer : model.parameters().buffers()) {
        for (const Param& param : buffer.params()) {
            for (const TensorSlice& slice : param.slices) {
                if (slice.rows.first == 0 && (adapters_too || !is_adapter(slice.name)))
                    tensors.emplace_back(slice.name, slice.shape, slice.transposed);
            }
        }
    }
    return tensors;
}

}  // namespace titanite
