// Muon needs each matrix whole, and FSDP and TP cut it. So the matrices of a few layers at a time, a round, are dealt
// out to the ranks in shares of equal work, and each is orthogonalized once, by its owner:
//
//     a rank's shard ---> its TP rank's parts ---> whole matrices ---> parts ---> shard ---> every replica's shard
//                    fsdp                      tp                  tp       fsdp         dp
//
// A rank's experts are whole as far as TP and EP go, so they skip the second exchange and the third.
//
// The owner sets TP's parts side by side in the order of the ranks. That may not be the checkpoint's order of rows,
// which does no harm: permuting a matrix's rows permutes those of the result.
#pragma once

#include "parallel/optim/state.h"
#include "parallel/route.h"

namespace titanite {

// Matrices of one shape that follow each other in a parameter.
struct MatrixRun {
    const ShardState* state;
    const Param* param;
    int64_t offset;  // in the buffer
    int64_t count;
    int64_t rows;  // of a whole one
    int64_t columns;
    // Read as `height` rows, a whole one has each TP rank's part in some of its columns. Uncut, it is one part.
    int64_t height;
    Cuts widths;
};

class MuonRound {
public:
    // All have the same shard groups, and TP cuts all of them or none.
    explicit MuonRound(std::vector<MatrixRun> runs);

    // What this rank's shards have of the round lies in one flat tensor, in these segments.
    struct Segment {
        const ShardState* state;
        const Param* param;
        int64_t longer_side;  // of its matrices
        Extent in_shard;
        int64_t first;

        Tensor of_shard(const Tensor& x) const { return x ? x.slice_rows(in_shard.first, in_shard.count) : x; }
        Tensor of_round(const Tensor& x) const { return x.slice_rows(first, in_shard.count); }
    };
    const std::vector<Segment>& segments() const { return segments_; }
    int64_t elements() const { return by_replica_.total(); }
    const ParamBuffer& first_buffer() const { return *first_buffer_; }

    // The matrices that this rank owns lie in another, in stacks that are each worth one batched matmul.
    struct Stack {
        int64_t first;
        int64_t count;
        int64_t rows;
        int64_t columns;
    };
    const std::vector<Stack>& stacks() const { return stacks_; }

    // From the first tensor to the second, and back. The ranks of a pipeline stage must all call them.
    Tensor gather(const Tensor& sharded) const;
    void scatter(const Tensor& sharded, Tensor owned) const;

private:
    struct Owner {
        int replica;
        int shard;
        int tp_rank;
    };
    void add(const MatrixRun& run, Owner owner);
    void add_to_stacks(const MatrixRun& run);
    // Calls visit(a part in `parts`, its place in `wholes`) for each that this rank owns.
    void for_each_part(const Tensor& parts, const Tensor& wholes,
                       const std::function<void(const Tensor&, const Tensor&)>& visit) const;

    const ParamBuffer* first_buffer_;
    ShardGroups groups_;
    Group* tp_;  // null if the matrices are not cut by it
    std::vector<Segment> segments_;
    Cuts by_replica_;  // the elements whose matrices each replica owns
    Route among_shards_;
    Route among_tp_;
    std::vector<MatrixRun> owned_;
    std::vector<Stack> stacks_;
};

// For all the matrices of these shards. Ranks that share a matrix get rounds that match.
std::vector<MuonRound> plan_muon_rounds(std::span<const ShardState* const> shards);

}  // namespace titanite
