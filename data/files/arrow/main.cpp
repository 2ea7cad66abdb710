// read_table FILE: prints the rows of a Parquet or Arrow file, in the form that data/files/table.h describes.
// As a process of its own, it also keeps a damaged file from taking the run down with it.
#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <sys/resource.h>

#include <bit>
#include <cstdio>

namespace {

constexpr int64_t rows_at_once = 32;                  // they may hold photos
constexpr rlim_t memory_allowance = rlim_t{4} << 30;  // beyond twice the file's size
constexpr int deepest_column = 100;

void check(const arrow::Status& status) {
    if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
    check(result.status());
    return std::move(result).ValueUnsafe();
}

// MessagePack, in the longest form of each type: a tag, and then a big-endian number.
class RowWriter {
public:
    void write(const arrow::RecordBatch& batch) {
        for (int64_t row = 0; row < batch.num_rows(); row++) {
            row_.clear();
            put(map, batch.num_columns());
            for (int column = 0; column < batch.num_columns(); column++) {
                put_bytes(string, batch.column_name(column));
                put_cell(*batch.column(column), row, 0);
            }
            const int64_t length = std::ssize(row_);
            if (fwrite(&length, sizeof length, 1, stdout) != 1 || fwrite(row_.data(), row_.size(), 1, stdout) != 1)
                throw std::runtime_error("its rows cannot be passed on");
        }
    }

private:
    enum Tag : uint8_t {
        null = 0xc0,
        no = 0xc2,
        yes = 0xc3,
        binary = 0xc6,
        json_text = 0xc9,  // MessagePack's "extension"
        real = 0xcb,
        natural = 0xcf,
        integer = 0xd3,
        string = 0xdb,
        list = 0xdd,
        map = 0xdf,
    };

    void put(Tag tag, uint64_t number = 0) {
        const int bytes = tag <= yes ? 0 : tag >= real && tag <= integer ? 8 : 4;
        row_ += static_cast<char>(tag);
        for (int i = bytes - 1; i >= 0; i--) row_ += static_cast<char>(number >> 8 * i);
    }

    void put_bytes(Tag tag, std::string_view bytes) {
        put(tag, bytes.size());
        if (tag == json_text) row_ += '\1';
        row_ += bytes;
    }

    template <class Array>
    static const Array& as(const arrow::Array& array) {
        return static_cast<const Array&>(array);
    }

    static std::string_view bytes_in(const arrow::Array& array, int64_t row) {
        if (arrow::is_binary_view_like(array.type_id())) return as<arrow::BinaryViewArray>(array).GetView(row);
        if (arrow::is_large_binary_like(array.type_id())) return as<arrow::LargeBinaryArray>(array).GetView(row);
        return as<arrow::BinaryArray>(array).GetView(row);
    }

    template <class List>
    void put_list(const List& lists, int64_t row, int depth) {
        put(list, lists.value_length(row));
        for (int64_t i = 0; i < lists.value_length(row); i++)
            put_cell(*lists.values(), lists.value_offset(row) + i, depth);
    }

    // A struct has all the keys of its column, and null for those that this row lacked.
    void put_struct(const arrow::StructArray& structs, int64_t row, int depth) {
        std::vector<int> filled;
        for (int field = 0; field < structs.num_fields(); field++) {
            if (structs.field(field)->IsValid(row)) filled.push_back(field);
        }
        put(map, filled.size());
        for (const int field : filled) {
            put_bytes(string, structs.type()->field(field)->name());
            put_cell(*structs.field(field), row, depth);
        }
    }

    void put_map(const arrow::MapArray& maps, int64_t row, int depth) {
        put(map, maps.value_length(row));
        for (int64_t i = maps.value_offset(row); i < maps.value_offset(row + 1); i++) {
            put_bytes(string, checked(maps.keys()->GetScalar(i))->ToString());
            put_cell(*maps.items(), i, depth);
        }
    }

    void put_cell(const arrow::Array& array, int64_t row, int depth) {
        using arrow::Type;
        if (++depth > deepest_column) throw std::runtime_error("a column is nested over 100 deep");
        if (array.IsNull(row)) return put(null);
        switch (array.type_id()) {
            case Type::STRING:
            case Type::LARGE_STRING:
            case Type::STRING_VIEW:
                return put_bytes(string, bytes_in(array, row));
            case Type::BINARY:
            case Type::LARGE_BINARY:
            case Type::BINARY_VIEW:
                return put_bytes(binary, bytes_in(array, row));
            case Type::LIST:
                return put_list(as<arrow::ListArray>(array), row, depth);
            case Type::LARGE_LIST:
                return put_list(as<arrow::LargeListArray>(array), row, depth);
            case Type::FIXED_SIZE_LIST:
                return put_list(as<arrow::FixedSizeListArray>(array), row, depth);
            case Type::STRUCT:
                return put_struct(as<arrow::StructArray>(array), row, depth);
            case Type::MAP:
                return put_map(as<arrow::MapArray>(array), row, depth);
            case Type::DICTIONARY: {
                const auto& coded = as<arrow::DictionaryArray>(array);
                return put_cell(*coded.dictionary(), coded.GetValueIndex(row), depth);
            }
            case Type::EXTENSION: {
                const auto& extended = as<arrow::ExtensionArray>(array);
                const bool is_json = extended.extension_type()->extension_name() == "arrow.json";
                return is_json ? put_bytes(json_text, bytes_in(*extended.storage(), row))
                               : put_cell(*extended.storage(), row, depth);
            }
            default:
                return put_scalar(array, row);
        }
    }

    void put_scalar(const arrow::Array& array, int64_t row) {
        using namespace arrow;
        const auto put_real = [&](double value) { put(real, std::bit_cast<uint64_t>(value)); };
        switch (array.type_id()) {
            case Type::BOOL:
                return put(as<BooleanArray>(array).Value(row) ? yes : no);
            case Type::INT8:
                return put(integer, as<Int8Array>(array).Value(row));
            case Type::INT16:
                return put(integer, as<Int16Array>(array).Value(row));
            case Type::INT32:
                return put(integer, as<Int32Array>(array).Value(row));
            case Type::INT64:
                return put(integer, as<Int64Array>(array).Value(row));
            case Type::UINT8:
                return put(natural, as<UInt8Array>(array).Value(row));
            case Type::UINT16:
                return put(natural, as<UInt16Array>(array).Value(row));
            case Type::UINT32:
                return put(natural, as<UInt32Array>(array).Value(row));
            case Type::UINT64:
                return put(natural, as<UInt64Array>(array).Value(row));
            case Type::FLOAT:
                return put_real(as<FloatArray>(array).Value(row));
            case Type::DOUBLE:
                return put_real(as<DoubleArray>(array).Value(row));
            default:  // dates, decimals and the like
                return put_bytes(string, checked(array.GetScalar(row))->ToString());
        }
    }

    std::string row_;
};

using Input = std::shared_ptr<arrow::io::ReadableFile>;

void print_parquet(const Input& file) {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();  // a page at a time, and not a row group
    pages.set_buffer_size(1 << 18);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties columns;
    columns.set_batch_size(rows_at_once);
    columns.set_pre_buffer(false);
    columns.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file, pages));
    const auto reader = checked(builder.properties(columns)->Build());
    const auto batches = checked(reader->GetRecordBatchReader());
    RowWriter writer;
    int64_t rows = 0;
    while (const auto batch = checked(batches->Next())) {
        check(batch->Validate());
        writer.write(*batch);
        rows += batch->num_rows();
    }
    if (rows != reader->parquet_reader()->metadata()->num_rows()) throw std::runtime_error("it lacks some of its rows");
}

// Arrow takes a file's offsets on trust unless it is asked to check them.
void print_arrow(const Input& file, bool is_stream) {
    RowWriter writer;
    const auto write = [&](const arrow::RecordBatch& batch) {
        check(batch.ValidateFull());
        writer.write(batch);
    };
    if (!is_stream) {
        const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(file));
        for (int i = 0; i < reader->num_record_batches(); i++) write(*checked(reader->ReadRecordBatch(i)));
        return;
    }
    if (checked(file->ReadAt(checked(file->GetSize()) - 8, 8))->ToHexString() != "FFFFFFFF00000000")
        throw std::runtime_error("the mark at a stream's end is missing");
    check(file->Seek(0));
    const auto reader = checked(arrow::ipc::RecordBatchStreamReader::Open(file));
    while (const auto batch = checked(reader->Next())) write(*batch);
}

}  // namespace

int main(int count, char** words) {
    try {
        if (count != 2) throw std::runtime_error("usage: read_table FILE");
        setenv("ARROW_DEFAULT_MEMORY_POOL", "system", 1);  // the others reserve more than the limit below
        const Input file = checked(arrow::io::ReadableFile::Open(words[1]));
        const rlim_t memory = memory_allowance + 2 * checked(file->GetSize());
        const rlimit limit{memory, memory}, no_core{0, 0};
        setrlimit(RLIMIT_DATA, &limit);
        setrlimit(RLIMIT_CORE, &no_core);
        setvbuf(stdout, nullptr, _IOFBF, 1 << 16);
        const std::string magic = checked(file->ReadAt(0, 4))->ToString();
        if (magic == "PAR1") {
            print_parquet(file);
        } else {
            print_arrow(file, magic != "ARRO");
        }
        return fflush(stdout) == 0 ? 0 : 1;
    } catch (const std::exception& error) {
        fprintf(stderr, "%s\n", error.what());
        return 1;
    }
}
