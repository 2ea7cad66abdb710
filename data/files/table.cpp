#include "data/files/table.h"

#include "data/files/archive_reader.h"
#include "data/files/json_text.h"
#include "data/media/child_process.h"

namespace titanite {
namespace {

// Where `make install` puts it, or else where `make` did.
fs::path find_table_reader(const fs::path& table) {
    const fs::path here = fs::read_symlink("/proc/self/exe").parent_path();
    for (const fs::path& folder : {here / "../lib/titanite", here / "build/arrow", fs::path(built_arrow_folder)}) {
        if (std::error_code absent; folder.is_absolute() && fs::exists(folder / "read_table", absent))
            return folder / "read_table";
    }
    throw InputError(
        "{}: this titanite was built without Apache Arrow, so it cannot read Parquet or Arrow; see docs/building.md",
        table.string());
}

void parse_json_cells(Json& value) {
    if (value.is_binary() && value.get_binary().has_subtype()) {
        const Json::binary_t& text = value.get_binary();
        value = parse_json({reinterpret_cast<const char*>(text.data()), text.size()});
    } else if (value.is_structured()) {
        for (Json& item : value) parse_json_cells(item);
    }
}

}  // namespace

void unpack_table(const fs::path& path, const std::function<void(std::string_view)>& write) {
    ChildProcess reader({find_table_reader(path), path});
    std::string buffer(1 << 20, '\0');
    for (size_t count = 0; (count = reader.read_some(buffer)) > 0;) write({buffer.data(), count});
    const ChildProcess::Ending ending = reader.finish();
    if (!ending.succeeded)
        throw damaged_file(path, ending.complaints.empty() ? "Arrow failed on it" : ending.complaints[0]);
}

RecordIndex index_rows(const File& rows) {
    RecordIndex index;
    for (int64_t offset = 0, size = rows.size(); offset < size;) {
        int64_t length = 0;
        rows.read(offset, &length, sizeof length);
        offset += sizeof length;
        index.spans.push_back({std::exchange(offset, offset + length), length, std::ssize(index.spans) + 1});
    }
    return index;
}

Json parse_row(std::string_view row) {
    Json record = Json::from_msgpack(row.begin(), row.end());
    parse_json_cells(record);
    return record;
}

}  // namespace titanite
