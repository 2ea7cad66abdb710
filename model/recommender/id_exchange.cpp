#include "model/recommender/id_exchange.h"

#include <cmath>
#include <cstring>

#include "kernels/bags.h"

namespace titanite {
namespace {

// The bags of one micro-batch and one group that go to one member.
struct OutgoingBags {
    std::vector<int64_t> rows;
    std::vector<int32_t> offsets;
};

class IdExchange {
public:
    IdExchange(Group& tower, const RecommenderConfig& config, const ShardingPlan& plan,
               const std::vector<TableGroup>& groups, const std::vector<Served>& served)
        : tower_(tower),
          device_(tower.device()),
          me_(tower.index()),
          config_(config),
          plan_(plan),
          groups_(groups),
          served_(served),
          outgoing_(served.size() * groups.size() * tower.size()) {}

    void sort_by_owner(const Features& features, size_t micro_batch) {
        struct Owner {
            OutgoingBags* bags;
            int64_t shift;  // from an id to its row in the stack
        };
        std::vector<std::vector<Owner>> owners(config_.tables.size());
        for (size_t group = 0; group < groups_.size(); group++) {
            for (int member = 0; member < tower_.size(); member++) {
                if (!groups_[group].pools_for(member, me_)) continue;
                const TableGroup::Share& share = groups_[group].shares[member];
                OutgoingBags& bags = outgoing_[place(micro_batch, group, member)];
                bags.rows.reserve(expected_count(micro_batch, group, me_, member) / 8 * 9);
                for (size_t i = 0; i < share.tables.size(); i++) {
                    const int table = share.tables[i];
                    owners[table].push_back({&bags, share.first_rows[i] - plan_.rows(table, member).first});
                }
            }
        }
        const int64_t* next = features.ids.data();
        int table = 0;
        for (const int32_t length : features.lengths) {
            const std::span ids(std::exchange(next, next + length), length);
            const bool by_row = plan_.sharding(table) == Sharding::row;
            for (const auto& [bags, shift] : owners[table]) {
                bags->offsets.push_back(static_cast<int32_t>(bags->rows.size()));
                if (by_row) continue;
                for (const int64_t id : ids) bags->rows.push_back(id + shift);
            }
            if (by_row) {
                const int64_t rows_each = plan_.rows(table, 0).count;
                for (const int64_t id : ids) {
                    const Owner& owner = owners[table][id / rows_each];
                    owner.bags->rows.push_back(id + owner.shift);
                }
            }
            if (++table == std::ssize(owners)) table = 0;
        }
    }

    // The host must wait for these, but at the start of a step the device has nothing else to do.
    void all_gather_counts() {
        for (const OutgoingBags& bags : outgoing_) counts_.push_back(static_cast<int32_t>(bags.rows.size()));
        if (tower_.size() == 1) return;
        Tensor all = device_.empty(DType::int32, tower_.size(), std::ssize(counts_));
        const Tensor mine = all.slice_rows(me_, 1);
        device_.upload(mine, counts_.data(), mine.bytes());
        tower_.all_gather(all, mine).wait();
        counts_ = device_.download<int32_t>(all);
    }

    ArrivingBags start(bool travels) {
        ArrivingBags arriving;
        for (size_t group = 0; group < groups_.size(); group++) {
            arriving.groups.push_back(receive(group));
            for (int member = 0; member < tower_.size() && travels; member++)
                send(group, member, arriving.groups.back());
        }
        if (!travels || tower_.size() == 1) return arriving;
        const Tensor outbox = device_.upload(outbox_, parcels_.empty() ? 0 : parcels_.back().second.end());
        std::vector<Message> sends;
        sends.reserve(parcels_.size());
        for (const auto& [member, words] : parcels_)
            sends.push_back({member, outbox.slice_rows(words.first, words.count)});
        arriving.pending = tower_.exchange({"all_to_all", reads(outbox), writes(arriving.groups[0].rows), 0},
                                           std::move(sends), std::move(receives_));
        return arriving;
    }

private:
    size_t place(size_t micro_batch, size_t group, int member) const {
        return (micro_batch * groups_.size() + group) * tower_.size() + member;
    }

    int64_t expected_count(size_t micro_batch, size_t group, int from, int to) const {
        if (!groups_[group].pools_for(to, from)) return 0;
        double ids = 0;
        for (const int table : groups_[group].shares[to].tables) {
            const TableConfig& facts = config_.tables[table];
            ids +=
                facts.bag_size * (static_cast<double>(plan_.rows(table, to).count) / static_cast<double>(facts.rows));
        }
        return std::llround(static_cast<double>(served_[micro_batch].ids[from]) * ids / config_.ids_in_sample());
    }

    int64_t count(size_t micro_batch, size_t group, int from, int to) const {
        if (device_.is_null()) return expected_count(micro_batch, group, from, to);
        return counts_[from * outgoing_.size() + place(micro_batch, group, to)];
    }

    // Calls visit(micro-batch, source, its bags, its look-ups) for the parts of a member's list, in order.
    template <class Visit>
    void for_each_part(size_t group, int member, const Visit& visit) const {
        Extent bags, lookups;
        for (size_t micro_batch = 0; micro_batch < served_.size(); micro_batch++) {
            for (int source = 0; source < tower_.size(); source++) {
                if (!groups_[group].pools_for(member, source)) continue;
                const int64_t samples = served_[micro_batch].samples[source].count;
                bags = {bags.end(), samples * groups_[group].shares[member].bags_in_sample()};
                lookups = {lookups.end(), count(micro_batch, group, source, member)};
                visit(micro_batch, source, bags, lookups);
            }
        }
    }

    GroupBags receive(size_t group) {
        GroupBags list;
        list.bags.bounds.resize(served_.size() + 1);
        list.lookups = list.bags;
        for_each_part(group, me_, [&](size_t micro_batch, int /*source*/, Extent bags, Extent lookups) {
            list.bags.bounds[micro_batch + 1] = bags.end();
            list.lookups.bounds[micro_batch + 1] = lookups.end();
        });
        if (std::max(list.bags.total(), list.lookups.total()) > INT32_MAX / 2)
            throw InputError("a rank would look up over 2^30 ids or bags in one step; lower --batch-size");
        list.rows = device_.empty(DType::int32, list.lookups.total(), row_number_words);
        list.offsets = device_.empty(DType::int32, list.bags.total() + 1);
        const auto end = static_cast<int32_t>(list.lookups.total());
        device_.upload(list.offsets.slice_rows(list.bags.total(), 1), &end, sizeof end);
        for_each_part(group, me_, [&](size_t /*micro_batch*/, int source, Extent bags, Extent lookups) {
            if (source == me_) return;
            receives_.push_back({source, list.rows.slice_rows(lookups.first, lookups.count)});
            receives_.push_back({source, list.offsets.slice_rows(bags.first, bags.count)});
        });
        return list;
    }

    // The sender knows where its bags will lie, so it sends their final offsets, and no lengths need adding up.
    void send(size_t group, int member, const GroupBags& own) {
        for_each_part(group, member, [&](size_t micro_batch, int source, Extent bags, Extent lookups) {
            if (source != me_) return;
            OutgoingBags& outgoing = outgoing_[place(micro_batch, group, member)];
            for (int32_t& offset : outgoing.offsets) offset += static_cast<int32_t>(lookups.first);
            if (member != me_) {
                add_parcel(member, outgoing.rows, lookups.count);
                return add_parcel(member, outgoing.offsets, bags.count);
            }
            device_.upload(own.rows.slice_rows(lookups.first, lookups.count), outgoing.rows.data(), 8 * lookups.count);
            device_.upload(own.offsets.slice_rows(bags.first, bags.count), outgoing.offsets.data(), 4 * bags.count);
        });
    }

    // On the null device there are no `values`.
    template <class T>
    void add_parcel(int member, const std::vector<T>& values, int64_t count) {
        const Extent words{parcels_.empty() ? 0 : parcels_.back().second.end(), count * int64_t{sizeof(T) / 4}};
        parcels_.emplace_back(member, words);
        if (values.empty()) return;
        outbox_.resize(words.end());
        std::memcpy(&outbox_[words.first], values.data(), values.size() * sizeof(T));
    }

    Group& tower_;
    Device& device_;
    int me_;
    const RecommenderConfig& config_;
    const ShardingPlan& plan_;
    const std::vector<TableGroup>& groups_;
    const std::vector<Served>& served_;
    std::vector<OutgoingBags> outgoing_;  // see place()
    std::vector<int32_t> counts_;         // of every member's `outgoing_`
    std::vector<int32_t> outbox_;
    std::vector<std::pair<int, Extent>> parcels_;  // a member, and its words in the outbox
    std::vector<Message> receives_;
};

}  // namespace

ArrivingBags start_id_exchange(Group& tower, const RecommenderConfig& config, const ShardingPlan& plan,
                               const std::vector<TableGroup>& groups, const std::vector<Served>& served,
                               std::span<const PackedSamples> micro_batches, bool travels) {
    IdExchange exchange(tower, config, plan, groups, served);
    for (size_t index = 0; index < micro_batches.size() && !tower.device().is_null(); index++)
        exchange.sort_by_owner(micro_batches[index].features, index);
    if (travels) exchange.all_gather_counts();
    return exchange.start(travels);
}

}  // namespace titanite
