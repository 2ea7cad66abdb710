// What --seq-len makes of the files: all documents and shards end to end, cut into samples of one length.
// Only the last can be shorter. A chat or a bad record is not joined, and stays a sample of its own.
//
// Documents are tokenized once to count their tokens, and again when a sample needs them.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "core/extent.h"
#include "data/chat/encoder.h"
#include "data/files/data_files.h"

namespace titanite {

struct Joining {
    int64_t seq_len = 0;
    const Encoder* encoder = nullptr;  // it must outlive the stream
    int64_t threads = 1;

    // The ranks that open the data share out the counting. `exchange` is called once, and returns all their parts.
    int reader = 0;
    int readers = 1;
    std::function<std::vector<std::string>(std::string_view)> exchange;
};

// Threads can share one.
class TokenStream {
public:
    TokenStream(const DataFiles& files, const Joining& joining);

    int64_t size() const { return windows_before(starts_.back()) + std::ssize(apart_); }
    Place place(int64_t sample) const;  // where it starts
    int64_t first_entry(int64_t sample) const { return start_of(sample).entry; }
    uint64_t checksum(int64_t sample) const;
    Record read(int64_t sample) const;

    // Counting has read every record, so it has found these before any step.
    std::optional<int64_t> first_bad_sample() const { return first_bad_sample_; }

private:
    struct Apart {
        int64_t entry;
        int64_t sample;
    };
    struct Start {
        int64_t entry;
        std::optional<int64_t> token;  // in the stream; none for an entry that stands apart
    };

    int64_t windows_before(int64_t token) const { return divide_up(token, seq_len_); }
    int32_t count_tokens(int64_t entry) const;
    Start start_of(int64_t sample) const;
    std::shared_ptr<const Record> tokenized(int64_t entry, int64_t& bytes_read) const;

    const DataFiles& files_;
    const Encoder& encoder_;
    int64_t seq_len_;
    std::vector<int64_t> starts_{0};  // of each entry in the stream, and then its end
    std::vector<Apart> apart_;
    std::optional<int64_t> first_bad_sample_;

    // The latest long documents, each of which many samples need.
    mutable std::mutex mutex_;
    mutable std::map<int64_t, std::shared_ptr<const Record>> kept_;
    mutable std::deque<int64_t> kept_order_;
    mutable int64_t kept_tokens_ = 0;
};

}  // namespace titanite
