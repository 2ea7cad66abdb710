// Flash attention, forward and backward, on the tiles of attention_tiles.h. Multiply-adds are the limit.
#include "kernels/cpu/attention_one_query.h"
#include "kernels/cpu/attention_tiles.h"

namespace titanite::cpu::attention {
namespace {

// In a task: enough to pay for packing the keys, and few enough to stay in the second-level cache.
constexpr int64_t forward_tiles = 8;
constexpr int64_t backward_tiles = 4;

// --- Forward

// A tile of queries, and its running softmax. Each step's scores may raise a query's maximum; what was summed under
// the old maximum then shrinks by exp(old - new).
struct ForwardTile : Task::Tile {
    template <class T>
    void start(const AttentionForward& op, const Workspace<T>& space) {
        space.pack_by_feature(q_t, op.q, queries);
        std::fill_n(out_t.data, space.d * tile, 0.0F);
        std::fill_n(tops, tile, std::numeric_limits<float>::lowest());  // a window can hide all of a first step
    }

    // Turns the scores of one panel of queries into words of exp(scale (score - top)), in place, and rescales their
    // output so far. Lanes that have no query are computed too, and never used.
    template <class T>
    void add_scores(int64_t query, Rows scores_t, int64_t words, float scale, int64_t d) {
        const auto each_vector = [&](const auto& body) {
#pragma GCC unroll 4
            for (int v = 0; v < block_vectors; v++) body(v, query + v * vector_lanes);
        };
        Vector top[block_vectors], shrink[block_vectors], total[block_vectors];
        each_vector([&](int v, int64_t lane) { top[v] = load(tops + lane); });
        for (int64_t key = 0; key < words * per_word<T>; key++)
            each_vector([&](int v, int64_t lane) { top[v] = larger(top[v], load(scores_t[key] + lane)); });
        const float factor = scale * log2_e;
        each_vector([&](int v, int64_t lane) {
            shrink[v] = fast_exp2(factor * (load(tops + lane) - top[v]));
            total[v] = shrink[v] * load(totals + lane);
            store(tops + lane, top[v]);
        });
        for (int64_t word = 0; word < words; word++) {
            each_vector([&](int v, int64_t lane) {
                Vector p[per_word<T>];
                for (int i = 0; i < per_word<T>; i++)
                    total[v] += p[i] = fast_exp2(factor * (load(scores_t[word * per_word<T> + i] + lane) - top[v]));
                store(scores_t[word] + lane, words_down(p));
            });
        }
        each_vector([&](int v, int64_t lane) { store(totals + lane, total[v]); });
        const Rows out = out_t;
        for (int64_t j = 0; j < d; j++)
            each_vector([&](int v, int64_t lane) { store(out[j] + lane, shrink[v] * load(out[j] + lane)); });
    }

    template <class T>
    void finish(const AttentionForward& op, const Workspace<T>& space, float scale, Rows spare) const {
        for (int64_t i = 0; i < queries.lanes(); i += vector_lanes) {
            const Vector share = 1 / load(totals + i);
            for (int64_t j = 0; j < space.d; j++) store(out_t[j] + i, share * load(out_t[j] + i));
        }
        space.store_t(op.out, queries, out_t, spare);
        for (int64_t i = 0; i < queries.count; i++)
            op.lse.row<float>(queries.first + i)[head] = scale * tops[i] + std::log(totals[i]);
    }

    Rows q_t, out_t;
    alignas(64) float tops[tile];    // m in the FlashAttention papers
    alignas(64) float totals[tile];  // ℓ
};

template <class T>
void forward(const AttentionForward& op, const Task& task) {
    const int64_t d = task.d;
    Workspace<T> space(d, 2 * task.tiles());
    const Rows k = space.by_token(key_step), v = space.by_token(key_step), p_t = space.scores();
    thread_local std::vector<ForwardTile> tiles;
    tiles.clear();
    for (int64_t i = 0; i < task.tiles(); i++)
        tiles.push_back({task.tile_at(i), space.by_feature(), space.by_feature()});

    for (int64_t step = task.first_step(); step < task.end_step(); step++) {
        const bool starts = step == task.first_step(), ends = step + 1 == task.end_step();
        space.pack_by_token(k, op.k, task.keys_of(step));
        space.pack_down(v, op.v, task.keys_of(step));
        for (int64_t i = 0; i < task.tiles(); i++) {
            ForwardTile& own = tiles[i];
            if (starts) own.start(op, space);
            Lookahead ahead;
            if (starts && i + 1 < task.tiles()) ahead.add(space.region(op.q, tiles[i + 1].queries));
            if (ends) ahead.add(space.region(op.out, own.queries));
            for (const Tensor* x : {&op.k, &op.v})
                if (!ends) ahead.add(space.region(*x, task.keys_of(step + 1)).part(i, task.tiles()));

            const int64_t keys = task.keys_for(own, step), lanes = own.queries.lanes();
            if (keys == 0) continue;
            tile_matmul<T>(p_t, plain(k), own.q_t, keys, lanes, words_for<T>(d), false, &ahead);
            task.mask<T>(p_t, own, step, keys);
            for (int64_t query = 0; query < lanes; query += block_columns)
                own.add_scores<T>(query, p_t, words_for<T>(keys), task.scale(), d);
            tile_matmul<T>(own.out_t, transposed(v), p_t, d, lanes, words_for<T>(keys), true, &ahead);
        }
    }
    for (const ForwardTile& own : tiles) own.finish(op, space, task.scale(), k);
}

// --- Backward

struct BackwardTile : Task::Tile {
    template <class T>
    void start(const AttentionBackward& op, const Workspace<T>& space) {
        space.pack_by_feature(q_t, op.forward.q, queries);
        space.pack_down(q, op.forward.q, queries);
        space.pack_by_feature(dout_t, op.dout, queries);
        space.pack_down(dout, op.dout, queries);
        std::fill_n(dq_t.data, space.d * tile, 0.0F);
        for (int64_t i = 0; i < queries.count; i++) {
            const auto row = [&](const Tensor& x) { return x.row<T>(queries.first + i) + queries.column; };
            lse[i] = log2_e * op.forward.lse.row<float>(queries.first + i)[head];
            expected_dp[i] = dot(row(op.dout), row(op.forward.out), space.d);
        }
    }

    // Turns the scores into words of p, and dp into words of ds, each in place and paired along its rows. ds_down gets
    // ds paired down its columns; where a word is one number, it is ds_t.
    template <class T>
    void to_gradients(Rows p_t, Rows ds_t, Rows ds_down, int64_t words, float scale) const {
        const float factor = scale * log2_e;
        const int64_t lanes = queries.lanes();
        for (int64_t word = 0; word < words; word++) {
            for (int64_t i = 0; i < lanes; i += vector_lanes) {
                const Vector top = load(lse + i), expected = load(expected_dp + i);
                Vector ds[per_word<T>];
                for (int half = 0; half < per_word<T>; half++) {
                    const int64_t key = word * per_word<T> + half;
                    const Vector p = fast_exp2(factor * load(p_t[key] + i) - top);
                    ds[half] = p * (scale * (load(ds_t[key] + i) - expected));
                    store_words_along<T>(p_t[key], i, p);
                    store_words_along<T>(ds_t[key], i, ds[half]);
                }
                if constexpr (per_word < T >> 1) store(ds_down[word] + i, words_down(ds));
            }
        }
    }

    Rows q_t, dout_t, q, dout, dq_t;
    alignas(64) float lse[tile];          // to base 2
    alignas(64) float expected_dp[tile];  // rowsum(dout * out), the papers' D
};

// dk and dv are sums over the tasks of a sequence and key head. They add to each step's keys in the order of their
// numbers, so the result does not depend on the threads. A task waits only for the one before it, which has started.
class KeyGradients {
public:
    KeyGradients(const AttentionBackward& op, int64_t tasks)
        : op_(op), width_(op.dk.columns()), steps_done_(tasks), apart_(Task::in_each_part(op.forward)) {
        thread_local Scratch scratch;
        const bool in_place = op.dk.dtype() == DType::fp32;
        float* both = in_place ? nullptr : scratch.get(2 * op.dk.size());
        dk_ = in_place ? Rows{op.dk.data<float>(), op.dk.stride()} : Rows{both, 2 * width_};
        dv_ = in_place ? Rows{op.dv.data<float>(), op.dv.stride()} : Rows{both + width_, 2 * width_};
        parallel_rows(op.dk.rows(), 2 * width_, [&](int64_t row) {
            for (const Rows sums : {dk_, dv_}) std::fill_n(sums[row], width_, 0.0F);
        });
    }

    // A task has nothing to add before this step, or nothing more.
    void pass_to(int64_t task, int64_t step) {
        steps_done_[task] = static_cast<int32_t>(step);
        steps_done_[task].notify_all();
    }

    std::array<Region, 2> regions(Span keys, int64_t d) const {
        return {Region::of(dk_[keys.first] + keys.column, dk_.stride, keys.count, d),
                Region::of(dv_[keys.first] + keys.column, dv_.stride, keys.count, d)};
    }

    void add(int64_t task, int64_t step, Span keys, int64_t d, Rows dk, Rows dv) {
        if (task >= apart_) {
            const std::atomic<int32_t>& before = steps_done_[task - apart_];
            for (int32_t done = before; done <= step; done = before) before.wait(done);
        }
        for (int64_t i = 0; i < keys.count; i++) {
            add_scaled(dk_[keys.first + i] + keys.column, dk[i], 1, d);
            add_scaled(dv_[keys.first + i] + keys.column, dv[i], 1, d);
        }
        pass_to(task, step + 1);
    }

    void finish() const {
        if (op_.dk.dtype() == DType::fp32) return;
        parallel_rows(op_.dk.rows(), 2 * width_, [&](int64_t row) {
            convert(op_.dk.row<Bf16>(row), dk_[row], width_);
            convert(op_.dv.row<Bf16>(row), dv_[row], width_);
        });
    }

private:
    const AttentionBackward& op_;
    int64_t width_;
    std::vector<std::atomic<int32_t>> steps_done_;
    int64_t apart_;  // the numbers of two tasks that take turns
    Rows dk_{}, dv_{};
};

template <class T>
void backward(const AttentionBackward& op, const Task& task, int64_t number, KeyGradients& sums) {
    constexpr bool in_pairs = per_word < T >> 1;
    const int64_t d = task.d;
    sums.pass_to(number, task.first_step());
    Workspace<T> space(d, 5 * task.tiles());
    const Rows k = space.by_token(key_step), k_down = in_pairs ? space.by_token(key_step) : k;
    const Rows v = space.by_token(key_step), dk = space.by_token(key_step), dv = space.by_token(key_step);
    const Rows p_t = space.scores(), ds_t = space.scores(), ds_down = in_pairs ? space.scores() : ds_t;
    thread_local std::vector<BackwardTile> tiles;
    tiles.clear();
    for (int64_t i = 0; i < task.tiles(); i++) {
        tiles.push_back({task.tile_at(i), space.by_feature(), space.by_feature(), space.by_token(), space.by_token(),
                         space.by_feature()});
    }

    for (int64_t step = task.first_step(); step < task.end_step(); step++) {
        const bool starts = step == task.first_step(), ends = step + 1 == task.end_step();
        const Span all_keys = task.keys_of(step);
        space.pack_by_token(k, op.forward.k, all_keys);
        if (in_pairs) space.pack_down(k_down, op.forward.k, all_keys);
        space.pack_by_token(v, op.forward.v, all_keys);
        for (const Rows part : {dk, dv}) std::fill(part[0], part[all_keys.count], 0.0F);
        for (int64_t i = 0; i < task.tiles(); i++) {
            BackwardTile& own = tiles[i];
            if (starts) own.start(op, space);
            Lookahead ahead;
            for (const Tensor* x : {&op.forward.q, &op.dout, &op.forward.out})
                if (starts && i + 1 < task.tiles()) ahead.add(space.region(*x, tiles[i + 1].queries));
            if (ends) ahead.add(space.region(op.dq, own.queries));
            for (const Region& region : sums.regions(all_keys, d)) ahead.add(region.part(i, task.tiles()));
            for (const Tensor* x : {&op.forward.k, &op.forward.v})
                if (!ends) ahead.add(space.region(*x, task.keys_of(step + 1)).part(i, task.tiles()));

            const int64_t keys = task.keys_for(own, step), lanes = own.queries.lanes();
            if (keys == 0) continue;
            const int64_t key_words = words_for<T>(keys), query_words = words_for<T>(own.queries.count);
            tile_matmul<T>(p_t, plain(k), own.q_t, keys, lanes, words_for<T>(d), false, &ahead);
            tile_matmul<T>(ds_t, plain(v), own.dout_t, key_words * per_word<T>, lanes, words_for<T>(d), false, &ahead);
            task.mask<T>(p_t, own, step, keys);
            own.to_gradients<T>(p_t, ds_t, ds_down, key_words, task.scale());
            tile_matmul<T>(own.dq_t, transposed(k_down), ds_down, d, lanes, key_words, true, &ahead);
            tile_matmul<T>(dk, plain(ds_t), own.q, keys, space.padded, query_words, true, &ahead);
            tile_matmul<T>(dv, plain(p_t), own.dout, keys, space.padded, query_words, true, &ahead);
        }
        sums.add(number, step, all_keys, d, dk, dv);
    }
    for (const BackwardTile& own : tiles) space.store_t(op.dq, own.queries, own.dq_t, k);
}

}  // namespace
}  // namespace titanite::cpu::attention

namespace titanite {

using namespace cpu::attention;

void AttentionForward::cpu() const {
    in_order(Task::count(*this, forward_tiles), [&](int64_t number) {
        const Task task(*this, forward_tiles, number);
        if (task.tiles() == 0 || cpu::attend_one_query(*this, number % Task::in_each_part(*this))) return;
        with_float_type(q.dtype(), [&]<class T>(T) { forward<T>(*this, task); });
    });
}

void AttentionBackward::cpu() const {
    const int64_t tasks = Task::count(forward, backward_tiles);
    KeyGradients sums(*this, tasks);
    in_order(tasks, [&](int64_t number) {
        const Task task(forward, backward_tiles, number);
        if (task.tiles() > 0) with_float_type(dq.dtype(), [&]<class T>(T) { backward<T>(*this, task, number, sums); });
        sums.pass_to(number, INT32_MAX);
    });
    sums.finish();
}

}  // namespace titanite
