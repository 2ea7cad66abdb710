#include "model/io/shards.h"

#include <sys/mman.h>

#include <sstream>

#include "core/checksum.h"

namespace titanite {
namespace {

constexpr int64_t write_elements = 1 << 20;
constexpr int64_t sync_bytes = 256 << 20;  // so that a writer that is told to stop is never long in fsync
constexpr int64_t huge_page = 2 << 20;
constexpr size_t most_open_files = 256;

// Calls visit(rows, columns, first element in the chunk) for the chunk's rectangles in the whole tensor. A shard may
// start and end within a row, so there are up to three.
template <class Visit>
void for_each_rectangle(const Chunk& chunk, const Visit& visit) {
    const TensorSlice& slice = chunk.slice;
    const int64_t width = slice.columns.count;
    for (int64_t done = 0; done < chunk.extent.count;) {
        const int64_t left = chunk.extent.count - done;
        const int64_t row = (chunk.extent.first + done) / width;
        const int64_t column = (chunk.extent.first + done) % width;
        const int64_t columns = std::min(left, width - column);
        const int64_t rows = columns == width ? left / width : 1;
        visit(Extent{slice.rows.first + row, rows}, Extent{slice.columns.first + column, columns}, done);
        done += rows * columns;
    }
}

// Some of the chunk's elements in a tensor that is laid out like its buffer's shard.
Tensor part_of(const Tensor& shard, const Chunk& chunk, Extent part) {
    return shard.slice_rows(chunk.in_buffer - chunk.buffer.shard().first + part.first, part.count);
}

// For a state with one number for each row of a sparse buffer's slice: that as a tensor, and its part of the `values`.
std::pair<TensorSlice, Tensor> by_row_of(const Chunk& share, const NamedState& state) {
    const TensorSlice& table = share.slice;
    return {TensorSlice(table.name + "." + state.name, {table.shape[0], 1}).only_rows(table.rows),
            state.values.slice_rows(share.in_buffer / table.columns.count, table.rows.count)};
}

std::map<const ParamBuffer*, const ShardState*> by_buffer(std::span<const ShardState> states) {
    std::map<const ParamBuffer*, const ShardState*> found;
    for (const ShardState& state : states) found[state.buffer] = &state;
    return found;
}

// Of an entry whose name lists none.
std::vector<std::string> usual_planes() { return {master_weights, first_moment, second_moment}; }

std::string spell_planes(const ShardState& state) {
    if (std::ranges::equal(state.named, usual_planes(), {}, &NamedState::name)) return "";
    std::string text;
    for (const NamedState& plane : state.named) text += ":" + plane.name;
    return text;
}

std::vector<std::string> read_planes(std::istream& text) {
    std::vector<std::string> planes;
    if (text.get() != ':') return usual_planes();
    for (std::string name; std::getline(text, name, ':');) planes.push_back(name);
    return planes;
}

}  // namespace

StateWriter::StateWriter(Model& model, std::span<const ShardState> states) : device_(model.device()) {
    const auto state_of = by_buffer(states);
    for_each_share(model, [&](const Chunk& share) {
        if (!share.buffer.is_first_copy() || !state_of.contains(&share.buffer)) return;
        const ShardState& state = *state_of.at(&share.buffer);
        for_each_rectangle(share, [&](Extent rows, Extent columns, int64_t first) {
            const Extent part{first, rows.count * columns.count};
            Entry& entry =
                entries_[fmt::format("{}@{},{}{}", share.slice.name, rows.first, columns.first, spell_planes(state))];
            entry.shape = {std::ssize(state.named), rows.count, columns.count};
            for (const NamedState& plane : state.named) entry.planes.push_back(part_of(plane.values, share, part));
            elements_ += std::ssize(state.named) * part.count;
        });
        has_tables_ |= share.buffer.kind().sparse.has_value();
        if (share.slice.columns.first > 0) return;  // all who share the columns have the same numbers
        for (const NamedState& plane : state.by_row) {
            const auto [slice, values] = by_row_of(share, plane);
            entries_[fmt::format("{}@{},0:{}", slice.name, slice.rows.first, plane.name)] = {{1, values.size(), 1},
                                                                                             {values}};
            elements_ += values.size();
        }
    });
}

bool StateWriter::take_snapshot() {
    if (has_tables_) return false;
    const int64_t room = round_up(bytes(), huge_page);
    snapshot_.reset(static_cast<float*>(std::aligned_alloc(huge_page, room)));
    if (!snapshot_) return false;
    // Faulting the pages in takes longer than copying, so ask for large ones, and let all threads touch them.
    madvise(snapshot_.get(), room, MADV_HUGEPAGE);
    float* next = snapshot_.get();
#pragma omp parallel for if (room > huge_page)
    for (int64_t i = 0; i < elements_; i += 1024) next[i] = 0;
    for (auto& entry : entries_) {
        for (Tensor& plane : entry.second.planes) {
            device_.download(next, plane);
            next += std::exchange(plane, {}).size();  // only the main thread may let go of a tensor
        }
    }
    return true;
}

FileRecord StateWriter::write(const fs::path& path, const std::stop_token& stop) const {
    SafetensorsFile::Tensors tensors;
    for (const auto& [name, entry] : entries_) tensors[name] = {"F32", entry.shape};
    const SafetensorsFile created = SafetensorsFile::create(path, std::move(tensors));
    const File& file = created.file();
    int64_t end = file.size();
    Checksum sum;
    sum.add(File::open(path), 0, end);

    // source(some elements) says where they are on the host.
    const auto append = [&](const std::string& name, int64_t elements, const auto& source) {
        for (int64_t done = 0; done < elements; done += write_elements) {
            if (stop.stop_requested()) throw RunError("{}: the run ended before it was written", path.string());
            const Extent part{done, std::min(write_elements, elements - done)};
            const float* values = source(part);
            expect_finite(name.substr(0, name.rfind('@')), {values, static_cast<size_t>(part.count)});
            sum.add(values, 4 * part.count);
            file.write(end, values, 4 * part.count);
            if ((end + 4 * part.count) / sync_bytes != end / sync_bytes) file.sync();
            end += 4 * part.count;
        }
    };
    std::vector<float> values(snapshot_ ? 0 : write_elements);
    const float* copy = snapshot_.get();
    for (const auto& entry : entries_) {
        if (snapshot_) {
            const int64_t elements = entry.second.shape[0] * entry.second.shape[1] * entry.second.shape[2];
            append(entry.first, elements, [&](Extent part) { return copy + part.first; });
            copy += elements;
            continue;
        }
        for (const Tensor& plane : entry.second.planes) {
            append(entry.first, plane.size(), [&](Extent part) {
                device_.download(values.data(), plane.slice_rows(part.first, part.count));
                return values.data();
            });
        }
    }
    file.sync();
    return {path.filename(), end, sum.text()};
}

StateReader::StateReader(const Manifest& manifest) : folder_(manifest.folder) {
    for (const FileRecord& record : manifest.shards) {
        const SafetensorsFile file = SafetensorsFile::open(paths_.emplace_back(folder_ / record.name));
        for (const auto& [key, stored] : file.tensors()) {
            const size_t at = key.rfind('@');
            int64_t row = 0;
            int64_t column = 0;
            char comma = 0;
            std::istringstream place(key.substr(at + 1));
            const bool has_place = at != std::string::npos && place >> row >> comma >> column;
            std::vector<std::string> planes = read_planes(place);
            if (!has_place || stored.dtype != "F32" || stored.shape.size() != 3 ||
                stored.shape[0] != std::ssize(planes)) {
                throw InputError("{}: {:.200} is not a part of a checkpoint", paths_.back().string(), key);
            }
            entries_[key.substr(0, at)].push_back({{row, stored.shape[1]},
                                                   {column, stored.shape[2]},
                                                   paths_.size() - 1,
                                                   stored.offset,
                                                   std::move(planes)});
        }
    }
}

void StateReader::read(const Chunk& chunk, const std::string& state, std::span<float> values) {
    int64_t found = 0;
    for_each_rectangle(chunk, [&](Extent rows, Extent columns, int64_t first) {
        if (!has(chunk.slice.name)) return;
        for (const Entry& entry : entries_.at(chunk.slice.name)) {
            const Extent from_rows = rows.within(entry.rows);
            const Extent from_columns = columns.within(entry.columns);
            const int64_t width = from_columns.count;
            if (width == 0) continue;
            const int64_t plane = std::ranges::find(entry.planes, state) - entry.planes.begin();
            if (plane == std::ssize(entry.planes)) {
                throw InputError("{}: it has no {} for tensor {}, so another optimizer saved it", folder_.string(),
                                 state, chunk.slice.name);
            }
            const int64_t from =
                (plane * entry.rows.count + from_rows.first) * entry.columns.count + from_columns.first;
            const int64_t to =
                first + entry.rows.within(rows).first * columns.count + entry.columns.within(columns).first;
            const int64_t at_once = width == columns.count && width == entry.columns.count ? from_rows.count : 1;
            for (int64_t row = 0; row < from_rows.count; row += at_once) {
                open(entry.file)
                    .read(entry.offset + 4 * (from + row * entry.columns.count), &values[to + row * columns.count],
                          4 * at_once * width);
            }
            found += from_rows.count * width;
        }
    });
    if (found != chunk.extent.count)
        throw InputError("{}: its shards do not hold all of tensor {}", folder_.string(), chunk.slice.name);
}

// A job may have had more ranks than a process can have open files.
const File& StateReader::open(size_t file) {
    if (!open_.contains(file)) {
        if (open_.size() == most_open_files) open_.clear();
        open_.emplace(file, File::open(paths_[file]));
    }
    return open_.at(file);
}

void load_shards(Model& model, std::span<const ShardState> states, const Manifest& manifest) {
    StateReader shards(manifest);
    const auto state_of = by_buffer(states);
    std::vector<float> values;
    for_each_chunk(model, [&](const Chunk& chunk) {
        if (!state_of.contains(&chunk.buffer)) return;
        values.resize(chunk.extent.count);
        for (const auto& [name, shard] : state_of.at(&chunk.buffer)->named) {
            shards.read(chunk, name, values);
            if (name == master_weights) {
                chunk.buffer.write(chunk.in_buffer, values);  // which rounds them for the kernels too
            } else {
                model.device().upload(part_of(shard, chunk, {0, chunk.extent.count}), values.data(),
                                      4 * chunk.extent.count);
            }
        }
    });
    for_each_share(model, [&](const Chunk& share) {
        if (!state_of.contains(&share.buffer)) return;
        for (const NamedState& state : state_of.at(&share.buffer)->by_row) {
            const auto [slice, on_device] = by_row_of(share, state);
            for (Extent part; part.end() < slice.size();) {
                part = {part.end(), std::min(write_elements, slice.size() - part.end())};
                values.resize(part.count);
                shards.read({share.buffer, share.param, slice, part}, state.name, values);
                model.device().upload(on_device.slice_rows(part.first, part.count), values.data(), 4 * part.count);
            }
        }
    });
    model.parameters().gather_replicated();
}

}  // namespace titanite
