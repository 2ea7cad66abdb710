#include "data/token_stream.h"

#include <algorithm>
#include <cstring>

#include "core/log.h"
#include "core/random.h"
#include "core/text.h"
#include "data/workers.h"

namespace titanite {
namespace {

// In place of a count of tokens.
constexpr int32_t chat = -1;
constexpr int32_t bad_record = -2;

constexpr int64_t long_document = 1024;
constexpr int64_t most_kept_tokens = 1 << 24;
constexpr int64_t bytes_worth_preparing = 64 << 20;

}  // namespace

TokenStream::TokenStream(const DataFiles& files, const Joining& joining)
    : files_(files), encoder_(*joining.encoder), seq_len_(joining.seq_len) {
    if (files.bytes_indexed() > bytes_worth_preparing) {
        log::note(fmt::format("tokenizing {} for --seq-len; `titanite prepare` would do that once for all runs",
                              format_bytes(files.bytes_indexed())));
    }
    const int readers = joining.readers;
    const std::vector<int32_t> mine =
        map_on_threads(divide_up(files.size() - joining.reader, readers), joining.threads,
                       [&](int64_t turn) { return count_tokens(turn * readers + joining.reader); });
    const std::string_view bytes(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(int32_t));
    const std::vector<std::string> parts = joining.exchange ? joining.exchange(bytes) : std::vector{std::string(bytes)};

    for (int64_t entry = 0; entry < files.size(); entry++) {
        const std::string& part = parts[entry % readers];
        const size_t offset = entry / readers * sizeof(int32_t);
        if (offset >= part.size()) throw InputError("the ranks see different data; give them all the same files");
        int32_t count = 0;
        std::memcpy(&count, part.data() + offset, sizeof count);
        if (count < 0) apart_.push_back({entry, size()});
        if (count == bad_record && !first_bad_sample_) first_bad_sample_ = apart_.back().sample;
        starts_.push_back(starts_.back() + std::max(count, 0));
    }
    if (starts_.back() == 0 && !first_bad_sample_)
        log::warning("--seq-len has no effect, since it does not join or cut chats; --max-tokens cuts them");
}

int32_t TokenStream::count_tokens(int64_t entry) const {
    if (const TokenShard* shard = files_.shard(entry)) return static_cast<int32_t>(shard->size());
    try {
        const Record record = files_.read(entry);
        return record.text ? static_cast<int32_t>(encoder_.encode_document(record).input_ids.size()) : chat;
    } catch (const InputError&) {
        return bad_record;
    }
}

TokenStream::Start TokenStream::start_of(int64_t sample) const {
    EXPECT(sample >= 0 && sample < size());
    const auto next_apart =
        std::partition_point(apart_.begin(), apart_.end(), [&](const Apart& apart) { return apart.sample < sample; });
    if (next_apart != apart_.end() && next_apart->sample == sample) return {next_apart->entry};
    const int64_t token = (sample - (next_apart - apart_.begin())) * seq_len_;
    return {std::upper_bound(starts_.begin(), starts_.end(), token) - starts_.begin() - 1, token};
}

Place TokenStream::place(int64_t sample) const {
    const auto [entry, token] = start_of(sample);
    Place place = files_.place(entry);
    if (files_.shard(entry) != nullptr) place.token = *token - starts_[entry];
    return place;
}

uint64_t TokenStream::checksum(int64_t sample) const {
    const auto [first_entry, first_token] = start_of(sample);
    if (!first_token) return files_.checksum(first_entry);
    const int64_t end = std::min(*first_token + seq_len_, starts_.back());
    uint64_t sum = *first_token - starts_[first_entry];
    for (int64_t entry = first_entry; starts_[entry] < end; entry++) {
        if (starts_[entry + 1] > starts_[entry]) sum = Random(sum, "").bits(files_.checksum(entry));
    }
    return sum;
}

Record TokenStream::read(int64_t sample) const {
    const auto [first_entry, first_token] = start_of(sample);
    if (!first_token) return files_.read(first_entry);
    const int64_t end = std::min(*first_token + seq_len_, starts_.back());
    Record window;
    for (int64_t entry = first_entry; starts_[entry] < end; entry++) {
        const int64_t first = std::max<int64_t>(*first_token - starts_[entry], 0);
        const int64_t count = std::min(end, starts_[entry + 1]) - starts_[entry] - first;
        if (count == 0) continue;
        if (files_.shard(entry) != nullptr) {
            const Record part = files_.read_shard(entry, first, count);
            window.tokens.insert(window.tokens.end(), part.tokens.begin(), part.tokens.end());
            window.bytes_read += part.bytes_read;
        } else {
            const std::shared_ptr<const Record> document = tokenized(entry, window.bytes_read);
            const auto part = document->tokens.begin() + first;
            window.tokens.insert(window.tokens.end(), part, part + count);
            if (window.warnings.empty()) window.warnings = document->warnings;
        }
    }
    return window;
}

std::shared_ptr<const Record> TokenStream::tokenized(int64_t entry, int64_t& bytes_read) const {
    const auto length = [&](int64_t of) { return starts_[of + 1] - starts_[of]; };
    // Threads that want the same long document wait for one of them to tokenize it.
    std::unique_lock lock(mutex_, std::defer_lock);
    if (length(entry) >= long_document) {
        lock.lock();
        if (const auto kept = kept_.find(entry); kept != kept_.end()) return kept->second;
    }
    const Record record = files_.read(entry);
    bytes_read += record.bytes_read;
    Sample sample = record.text ? encoder_.encode_document(record) : Sample{};
    EXPECT(std::ssize(sample.input_ids) == length(entry));
    auto document = std::make_shared<const Record>(
        Record{.tokens = std::move(sample.input_ids), .warnings = std::move(sample.warnings)});
    if (!lock.owns_lock()) return document;

    for (; kept_tokens_ > most_kept_tokens; kept_order_.pop_front()) {
        kept_tokens_ -= length(kept_order_.front());
        kept_.erase(kept_order_.front());
    }
    kept_order_.push_back(entry);
    kept_tokens_ += length(entry);
    return kept_[entry] = document;
}

}  // namespace titanite
