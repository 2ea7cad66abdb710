// Data files of one JSON record a line. Only an index of the lines stays in memory.
#pragma once

#include <string>
#include <vector>

#include "core/files.h"
#include "data/record.h"

namespace titanite {

struct Place {
    fs::path file;
    int64_t line = 0;  // from 1

    std::string text() const { return file.string() + ":" + std::to_string(line); }
};

// Threads can share one.
class Dataset {
public:
    // Image paths start from `media_root` or, where that is empty, from each file's folder.
    Dataset(const std::vector<fs::path>& files, const fs::path& media_root);

    // For a rank that opens no file, and knows only how many records the others have found.
    explicit Dataset(int64_t size) : unopened_(size) {}

    bool is_open() const { return !sources_.empty(); }
    int64_t size() const { return unopened_ + std::ssize(lines_); }
    int64_t bytes_indexed() const;
    Place place(int64_t index) const;

    // A bad record is an InputError that gives the cause, but not the place.
    Record read(int64_t index) const;

private:
    struct Source {
        fs::path path;
        fs::path media_folder;
        int64_t bytes = 0;
        int64_t end = 0;  // the index after its last record
    };
    struct Line {
        int64_t offset = 0;
        int64_t bytes = 0;
        int64_t number = 0;
    };

    void index_lines(const File& file);
    const Source& source_of(int64_t index) const;

    std::vector<Source> sources_;
    std::vector<Line> lines_;
    int64_t unopened_ = 0;
};

}  // namespace titanite
