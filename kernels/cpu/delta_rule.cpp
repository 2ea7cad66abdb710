// The delta rule in chunks, with the letters of kernels/delta_rule.h. A thread takes one key head of one sequence with
// all its value heads, which share Q Kᵀ and K Kᵀ, and no two threads add to the same number. A chunk's matrices stay in
// the second cache, in fp32 whatever the tensors' type. Multiply-adds are the limit.
#include "kernels/delta_rule.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/pack.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tile_matmul.h"

namespace titanite {
namespace {

using cpu::Rows;
using cpu::vector_lanes;
using PerToken = std::array<float, delta_chunk>;

// A matrix in a thread's scratch. Each row is filled up to whole vectors with zeros.
struct Block : Rows {
    int64_t rows;
    int64_t columns;

    int64_t lanes() const { return round_up(columns, vector_lanes); }

    template <class T>
    void load(const Tensor& from, int64_t row, int64_t column) const {
        for (int64_t i = 0; i < rows; i++) {
            cpu::prefetch(from.row<T>(row + i + 8) + column, columns);  // a head's rows lie far apart
            cpu::convert((*this)[i], from.row<T>(row + i) + column, columns);
            std::fill((*this)[i] + columns, (*this)[i] + lanes(), 0.0F);
        }
    }
    template <class T>
    void store(const Tensor& to, int64_t row, int64_t column) const {
        for (int64_t i = 0; i < rows; i++) cpu::convert(to.row<T>(row + i) + column, (*this)[i], columns);
    }

    // Each element becomes value(row, column, what it was).
    template <class Value>
    void set(const Value& value) const {
        const int64_t count = lanes();
        for (int64_t i = 0; i < rows; i++) {
            float* row = (*this)[i];
#pragma omp simd
            for (int64_t j = 0; j < count; j++) row[j] = value(i, j, row[j]);
        }
    }
    void clear() const { std::fill_n(data, rows * stride, 0.0F); }
    void scale(float factor) const {
        set([=](int64_t, int64_t, float x) { return factor * x; });
    }
    void scale_rows(const PerToken& factors, float sign = 1) const {
        set([&, sign](int64_t i, int64_t, float x) { return sign * factors[i] * x; });
    }
    void add(const Block& other) const {
        set([=](int64_t i, int64_t j, float x) { return x + other[i][j]; });
    }

    // += aᵀ b
    void add_transposed_matmul(const Block& a, const Block& b) const {
        tile_matmul(*this, transposed(a), b, rows, lanes(), b.rows, true);
    }
};

// Cuts a thread's scratch into matrices. A copy cuts on from where the original stood.
class Workspace {
public:
    explicit Workspace(const DeltaRuleInputs& in) {
        thread_local cpu::Scratch scratch;
        const int64_t side = round_up(std::max<int64_t>({in.key_size(), in.value_size(), delta_chunk}), vector_lanes);
        const int64_t matrices = 32 + in.value_heads() / in.key_heads;
        next_ = scratch.get(matrices * side * cpu::cache_friendly_stride(side));
    }

    Block take(int64_t rows, int64_t columns) {
        const int64_t stride = cpu::cache_friendly_stride(columns);
        return {{std::exchange(next_, next_ + round_up(rows, vector_lanes) * stride), stride}, rows, columns};
    }
    Block zeros(int64_t rows, int64_t columns) {
        const Block block = take(rows, columns);
        block.clear();
        return block;
    }
    template <class T>
    Block load(const Tensor& from, Extent rows, Extent columns) {
        const Block block = take(rows.count, columns.count);
        block.load<T>(from, rows.first, columns.first);
        return block;
    }
    Block transpose(const Block& x) {
        const Block block = take(x.columns, x.rows);
        pack_right(block, cpu::Operand<float>{x.data, x.stride, true}, x.columns, x.rows);
        return block;
    }
    Block matmul(const Block& a, const Block& b) {
        const Block block = take(a.rows, b.columns);
        tile_matmul(block, plain(a), b, a.rows, block.lanes(), b.rows, false);
        return block;
    }

private:
    float* next_;
};

// For a square `a` that is 0 above its diagonal: c += a b, or c += aᵀ b. A few rows at a time, most zeros are skipped.
constexpr int64_t triangle_rows = 2 * cpu::block_rows;
void add_lower_matmul(const Block& c, const Block& a, const Block& b) {
    for (int64_t i = 0; i < c.rows; i += triangle_rows) {
        const int64_t count = std::min(triangle_rows, c.rows - i);
        tile_matmul(c.at(i, 0), plain(a.at(i, 0)), b, count, c.lanes(), i + count, true);
    }
}
void add_upper_matmul(const Block& c, const Block& a, const Block& b) {
    for (int64_t i = 0; i < c.rows; i += triangle_rows) {
        const int64_t count = std::min(triangle_rows, c.rows - i);
        tile_matmul(c.at(i, 0), transposed(a.at(i, i)), b.at(i, 0), count, c.lanes(), c.rows - i, true);
    }
}

// What is left after a decay. Less than this changes no sum, and would soon make subnormal numbers, which are slow.
float left_after(float exponent) { return exponent < -30 ? 0 : cpu::fast_exp(exponent); }

// One key head of one sequence.
struct Task {
    Task(const DeltaRuleInputs& in, int64_t number)
        : sequence(number / in.key_heads),
          start(in.offsets.data<int32_t>()[sequence]),
          end(in.offsets.data<int32_t>()[sequence + 1]),
          key_columns(Extent{number % in.key_heads, 1}.times(in.key_size())),
          value_heads(Extent{number % in.key_heads, 1}.times(in.value_heads() / in.key_heads)) {}

    int64_t chunks() const { return divide_up(end - start, delta_chunk); }
    Extent tokens(int64_t chunk) const {
        const int64_t first = start + chunk * delta_chunk;
        return {first, std::min<int64_t>(delta_chunk, end - first)};
    }
    int64_t slot(int64_t chunk) const { return start / delta_chunk + sequence + chunk; }

    int64_t sequence;
    int64_t start;
    int64_t end;
    Extent key_columns;
    Extent value_heads;
};

Extent rows_of_state(const DeltaRuleInputs& in, int64_t slot, int64_t head) {
    return Extent{slot * in.value_heads() + head, 1}.times(in.key_size());
}

// What a chunk's value heads share.
struct Keys {
    template <class T>
    Keys(T, Workspace& space, const DeltaRuleInputs& in, Extent rows, Extent columns)
        : tokens(rows), q(space.load<T>(in.q, rows, columns)), k(space.load<T>(in.k, rows, columns)) {
        q.scale(in.scale());
        const Block k_t = space.transpose(k);
        qk = space.matmul(q, k_t);
        kk = space.matmul(k, k_t);
    }

    Extent tokens;
    Block q, k, qk{}, kk{};
};

// One value head in one chunk, up to U.
struct Chunk {
    template <class T>
    Chunk(T, Workspace& space, const DeltaRuleInputs& in, const Keys& keys, int64_t head, const Block& state)
        : n(keys.tokens.count),
          columns(Extent{head, 1}.times(in.value_size())),
          v(space.load<T>(in.v, keys.tokens, columns)),
          d(space.take(n, n)),
          p(space.take(n, n)),
          w(space.zeros(n, n)),
          u(space.zeros(n, columns.count)) {
        read_gates(in, keys.tokens, head);
        p.set([&](int64_t i, int64_t j, float) { return keys.qk[i][j] * d[i][j]; });
        invert(keys.kk);
        const Block error = space.matmul(keys.k, state);
        error.set([&](int64_t i, int64_t j, float ks) { return v[i][j] - e[i] * ks; });
        add_lower_matmul(u, w, error);
    }

    void read_gates(const DeltaRuleInputs& in, Extent tokens, int64_t head) {
        PerToken c{};
        double sum = 0;
        for (int64_t i = 0; i < n; i++) {
            const float* gates = in.gates.row<float>(tokens.first + i) + head;
            c[i] = static_cast<float>(sum += gates[0]);
            beta[i] = cpu::fast_exp(gates[in.value_heads()]);
        }
        for (int64_t i = 0; i < n; i++) {
            e[i] = left_after(c[i]);
            f[i] = left_after(c[n - 1] - c[i]);
        }
        d.set([&](int64_t i, int64_t j, float) { return left_after(j <= i ? c[i] - c[j] : -INFINITY); });
    }

    // By forward substitution: each row of the inverse follows from those above it. D only scales row i by exp(c[i])
    // and column j by exp(-c[j]), so it can as well come after the inverting.
    void invert(const Block& kk) const {
        for (int64_t i = 0; i < n; i++) {
            const int64_t lanes = round_up(i, vector_lanes);
            tile_matmul(w.at(i, 0), plain(kk.at(i, 0)), w, 1, lanes, i, false);
            for (int64_t j = 0; j < lanes; j++) w[i][j] *= -beta[i];
            w[i][i] = 1;
        }
        w.set([&](int64_t i, int64_t j, float x) { return x * d[i][j] * beta[j]; });
    }

    float kept() const { return e[n - 1]; }  // of the state that entered

    int64_t n;
    Extent columns;
    Block v, d, p, w, u;
    PerToken e{}, f{}, beta{};
};

// Writes a chunk's result, and turns the state that entered it into the one that leaves.
template <class T>
void forward_chunk(const DeltaRuleForward& op, Workspace space, const Keys& keys, int64_t head, const Block& state) {
    const Chunk chunk(T{}, space, op.in, keys, head, state);
    const Block out = space.matmul(keys.q, state);
    out.scale_rows(chunk.e);
    add_lower_matmul(out, chunk.p, chunk.u);
    out.store<T>(op.out, keys.tokens.first, chunk.columns.first);

    chunk.u.scale_rows(chunk.f);
    state.scale(chunk.kept());
    state.add_transposed_matmul(keys.k, chunk.u);
}

// Summed over a chunk's value heads. M and G are summed before they meet Q and K.
struct KeyGradients {
    Block dq, dk, m, g;
};

// The rows' dots with Q or K that the gates' gradients are made of.
struct Dots {
    // A pair of tokens adds to the dc of the one that reads, and takes as much from that of the one that wrote. Where
    // they are the same token that is nothing, and leaving it out keeps its rounding from swamping a faded head's sum.
    void add_pairs(const Block& m, const Block& g, const Keys& keys) {
        for (int64_t i = 0; i < m.rows; i++) {
            const float by_key = cpu::dot(g[i], keys.kk[i], i);
            dlog_beta[i] += by_key;
            dc[i] += by_key + cpu::dot(m[i], keys.qk[i], i);
#pragma omp simd
            for (int64_t j = 0; j < i; j++) dc[j] -= m[i][j] * keys.qk[i][j] + g[i][j] * keys.kk[i][j];
        }
    }

    // sum(dS' * S') is `through_state` and all of `into_state`. So g[i] gets those of the latter that are before i.
    void write(const Tensor& dgates, Extent tokens, int64_t head, float through_state) const {
        PerToken dg{};
        float sum = 0;
        for (int64_t i = tokens.count - 1; i >= 0; i--) dg[i] = sum += dc[i];
        sum = through_state;
        for (int64_t i = 0; i < tokens.count; sum += into_state[i++]) {
            float* row = dgates.row<float>(tokens.first + i) + head;
            row[0] = dg[i] + sum;
            row[dgates.columns() / 2] = dlog_beta[i];
        }
    }

    PerToken dlog_beta{}, dc{}, into_state{};
};

// Writes dv and dgates, adds to `sums`, and turns the gradient of the state that leaves into that of the one that
// entered.
template <class T>
void backward_chunk(const DeltaRuleBackward& op, Workspace space, const Keys& keys, int64_t slot, int64_t head,
                    const Block& dstate, const KeyGradients& sums) {
    const Block state = space.load<T>(op.states, rows_of_state(op.in, slot, head), {0, dstate.columns});
    const Chunk chunk(T{}, space, op.in, keys, head, state);
    const Block dout = space.load<T>(op.dout, keys.tokens, chunk.columns);
    const Block du = space.matmul(keys.k, dstate), dv = space.zeros(chunk.n, dstate.columns);
    du.scale_rows(chunk.f);
    add_upper_matmul(du, chunk.p, dout);
    add_upper_matmul(dv, chunk.w, du);
    dv.store<T>(op.dv, keys.tokens.first, chunk.columns.first);

    Dots dots;
    for (int64_t i = 0; i < chunk.n; i++) dots.dlog_beta[i] = cpu::dot(dv[i], chunk.v[i], dv.columns);
    const Block u_t = space.transpose(chunk.u), m = space.matmul(dout, u_t), g = space.matmul(dv, u_t);
    m.set([&](int64_t i, int64_t j, float x) { return x * chunk.d[i][j]; });
    g.set([&](int64_t i, int64_t j, float x) { return (j < i ? -x : 0) * chunk.d[i][j]; });
    dots.add_pairs(m, g, keys);
    sums.m.add(m);
    sums.g.add(g);

    dout.scale_rows(chunk.e);
    dv.scale_rows(chunk.e, -1);
    chunk.u.scale_rows(chunk.f);
    const Block state_t = space.transpose(state), dq = space.matmul(dout, state_t), dk_read = space.matmul(dv, state_t);
    const Block dk_write = space.matmul(chunk.u, space.transpose(dstate));
    for (int64_t i = 0; i < chunk.n; i++) {
        const float by_key = cpu::dot(dk_read[i], keys.k[i], dq.columns);
        dots.dlog_beta[i] += by_key;
        dots.dc[i] += by_key + cpu::dot(dq[i], keys.q[i], dq.columns);
        dots.into_state[i] = cpu::dot(dk_write[i], keys.k[i], dq.columns);
    }
    sums.dq.add(dq);
    sums.dk.add(dk_read);
    sums.dk.add(dk_write);

    dstate.scale(chunk.kept());
    float through_state = 0;
    for (int64_t i = 0; i < state.rows; i++) through_state += cpu::dot(dstate[i], state[i], state.columns);
    dots.write(op.dgates, keys.tokens, head, through_state);
    dstate.add_transposed_matmul(keys.q, dout);
    dstate.add_transposed_matmul(keys.k, dv);
}

std::vector<Block> zero_states(Workspace& space, const DeltaRuleInputs& in) {
    std::vector<Block> states(in.value_heads() / in.key_heads);
    for (Block& state : states) state = space.zeros(in.key_size(), in.value_size());
    return states;
}

template <class T>
void forward_task(const DeltaRuleForward& op, const Task& task) {
    Workspace lasting(op.in);
    const std::vector<Block> states = zero_states(lasting, op.in);
    const auto for_each_head = [&](const auto& body) {
        for (int64_t i = 0; i < task.value_heads.count; i++) body(task.value_heads.first + i, states[i]);
    };
    for_each_head([&](int64_t head, const Block& state) {
        if (op.carried) state.load<float>(op.carried, rows_of_state(op.in, task.sequence, head).first, 0);
    });
    for (int64_t chunk = 0; chunk < task.chunks(); chunk++) {
        Workspace space = lasting;
        const Keys keys(T{}, space, op.in, task.tokens(chunk), task.key_columns);
        for_each_head([&](int64_t head, const Block& state) {
            state.store<T>(op.states, rows_of_state(op.in, task.slot(chunk), head).first, 0);
            forward_chunk<T>(op, space, keys, head, state);
        });
    }
    for_each_head([&](int64_t head, const Block& state) {
        if (op.carried) state.store<float>(op.carried, rows_of_state(op.in, task.sequence, head).first, 0);
    });
}

template <class T>
void backward_task(const DeltaRuleBackward& op, const Task& task) {
    Workspace lasting(op.in);
    const std::vector<Block> dstates = zero_states(lasting, op.in);
    for (int64_t chunk = task.chunks() - 1; chunk >= 0; chunk--) {
        Workspace space = lasting;
        const Keys keys(T{}, space, op.in, task.tokens(chunk), task.key_columns);
        const int64_t n = keys.tokens.count, dk = op.in.key_size();
        const KeyGradients sums{space.zeros(n, dk), space.zeros(n, dk), space.zeros(n, n), space.zeros(n, n)};
        for (int64_t i = 0; i < task.value_heads.count; i++)
            backward_chunk<T>(op, space, keys, task.slot(chunk), task.value_heads.first + i, dstates[i], sums);

        add_lower_matmul(sums.dq, sums.m, keys.k);
        add_upper_matmul(sums.dk, sums.m, keys.q);
        add_lower_matmul(sums.dk, sums.g, keys.k);
        add_upper_matmul(sums.dk, sums.g, keys.k);
        sums.dq.scale(op.in.scale());
        sums.dq.store<T>(op.dq, keys.tokens.first, task.key_columns.first);
        sums.dk.store<T>(op.dk, keys.tokens.first, task.key_columns.first);
    }
}

}  // namespace

void DeltaRuleForward::cpu() const {
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_for(in.sequences() * in.key_heads, [&](int64_t task) { forward_task<T>(*this, {in, task}); });
    });
}

void DeltaRuleBackward::cpu() const {
    with_float_type(dq.dtype(), [&]<class T>(T) {
        cpu::parallel_for(in.sequences() * in.key_heads, [&](int64_t task) { backward_task<T>(*this, {in, task}); });
    });
}

}  // namespace titanite
