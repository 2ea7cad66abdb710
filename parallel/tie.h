// Keeps a head tied to the embedding's table when the two are on different ranks.
//
// The table has the master and the moments. The head computes with a copy, whose gradient is added to the table's
// before the norm is taken, since a tensor that is used twice gets the sum of both gradients. The copy's weights are
// refreshed after the update. Each rank has a rectangle of the table or of the copy, and where two ranks' rectangles
// overlap, a message passes between them.
#pragma once

#include "parallel/mesh.h"

namespace titanite {

class ParamBuffer;

class Tie {
public:
    Tie(Mesh& mesh, ParamBuffer& table, ParamBuffer& copy);

    void refresh_copy() const;
    void return_gradient() const;  // once each end has been summed over its replicas

private:
    struct Rectangle {
        Extent rows;
        Extent columns;
    };

    // This rank's share of the table, or of the copy.
    struct End {
        struct Overlap {
            int rank;
            Rectangle part;     // counted from the corner of the share
            bool same_replica;  // only those pass the gradient, or it would count once for each of the copy's replicas
        };

        // `shard` is the buffer's weights or gradient.
        std::vector<Message> messages(const Tensor& shard, bool is_gradient) const;

        ParamBuffer& buffer;
        Rectangle share;
        std::vector<Overlap> overlaps;
    };

    // Puts what arrives in its place, or adds it there.
    void carry(const std::vector<Message>& from, const std::vector<Message>& to, bool add) const;

    Mesh& mesh_;
    End table_;
    End copy_;
};

}  // namespace titanite
