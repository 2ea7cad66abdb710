// Continues several sequences at once through the training layers, keeping what each layer needs of the past:
// attention's keys and values, or a delta net's state.
//
// A sequence takes a free slot whenever there is one, and its prompt shares a pass with the others' next tokens. This
// is continuous batching: nothing is padded, and a long answer holds up no other.
#pragma once

#include "core/random.h"
#include "model/generation_cache.h"
#include "model/micro_batch.h"
#include "model/model.h"
#include "model/sampling.h"

namespace titanite {

struct Request {
    Sample prompt;
    int64_t limit;  // on the answer's tokens
    Random random;  // its own, so that what it draws does not depend on the others
    int64_t id = 0;
};

struct NextToken {
    int64_t id;  // the request's
    int32_t token;
    bool is_stop;  // which is no part of the answer
    bool is_last;  // by that, or by the limit
};

class Generator {
public:
    // `capacity` is the most tokens that any sequence will have. Memory may allow fewer slots than `most_slots`.
    Generator(Model& model, int64_t most_slots, int64_t capacity, const Sampling& sampling, std::vector<int32_t> stops);

    int64_t slots() const { return std::ssize(slots_); }
    int64_t running() const;

    void start(Request request);  // there must be a free slot

    // One pass, which gives each running sequence a token. One that gets its last leaves its slot.
    std::vector<NextToken> advance();

private:
    struct Sequence {
        Request request;      // whose prompt becomes, after the first pass, the one token that the model has not seen
        int64_t length = 0;   // in the cache
        int64_t cleared = 0;  // rows of the cache
        int64_t answered = 0;
        int32_t next_position = 0;  // behind the length, since an image takes fewer positions than tokens
    };

    PackedSamples pack(std::vector<SampleShape>& shapes);
    void clear_ahead(int64_t slot, int64_t length);
    void place_keys(const std::vector<SampleShape>& shapes);
    void place_recent_inputs(const std::vector<SampleShape>& shapes);
    Tensor next_logits();
    std::vector<int32_t> pick(const Tensor& logits) const;

    Model& model_;
    int64_t capacity_;
    Sampling sampling_;
    std::vector<int32_t> stops_;
    std::vector<std::optional<Sequence>> slots_;
    GenerationCache cache_;
};

}  // namespace titanite
