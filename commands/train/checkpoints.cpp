#include "commands/train/checkpoints.h"

#include <cmath>
#include <cstring>

#include "commands/train/report/history.h"
#include "commands/train/room.h"
#include "commands/train/stop.h"
#include "core/json.h"
#include "core/log.h"
#include "core/publish.h"

namespace titanite {
namespace {

using namespace std::chrono_literals;

constexpr double usual_interval = 30 * 60;
constexpr size_t unscheduled_kept = 2;

// What a rank tells rank 0 when it is done: its file, its error, or that it had nothing to save.
Json write_shards(const StateWriter& shards, const fs::path& path, const std::stop_token& stop) {
    if (shards.bytes() == 0) return Json::object();
    try {
        fs::create_directories(path.parent_path());
        const FileRecord file = shards.write(path, stop);
        return {{"name", file.name}, {"bytes", file.bytes}, {"crc32", file.crc32}};
    } catch (const std::exception& error) {
        return {{"error", error.what()}};
    }
}

// What the user has put into a checkpoint, such as an export of it, is not the run's to delete.
bool holds_only_its_own(const fs::path& folder) {
    try {
        std::set<fs::path> own{folder / manifest_file};
        for (const FileRecord& file : Manifest::read(folder).all_files()) own.insert(folder / file.name);
        return std::ranges::all_of(fs::recursive_directory_iterator(folder), [&](const fs::directory_entry& entry) {
            return entry.is_directory() || own.contains(entry.path());
        });
    } catch (const InputError&) {
        return false;
    }
}

}  // namespace

Checkpoints::Checkpoints(const RunSettings& settings, const World& world, const HostShare& host,
                         const RunFolder& folder, State state, const Manifest& run, const ModelFiles& files,
                         const std::optional<Manifest>& resumed)
    : settings_(settings), world_(world), host_(host), folder_(folder), state_(state), run_(run), files_(files) {
    if (!resumed) return;
    const Stopwatch clock;
    load_shards(state.model, state.optimizer.states(), *resumed);
    state.loader.resume(resumed->step, resumed->data);
    saved_step_ = resumed->step;
    note_step(resumed->step);
    const History history = world.rank() == 0 ? History::read(fs::path(settings.out) / metrics_file) : History();
    for (const auto& [step, loss] : history.curve(eval_prefix + "loss")) eval_losses_[step] = loss;
    if (const Curve& held_out = history.curve(held_out_key); !held_out.empty())
        held_out_ = static_cast<uint32_t>(held_out.back().value);
    std::erase_if(eval_losses_, [&](const auto& entry) {
        return entry.first > step_ || is_absent(checkpoint_path(settings.out, entry.first));
    });
    log::note(fmt::format("resuming after step {}, loaded in {:.3f} s", resumed->step, clock.seconds()));
}

// A run that fails must end within seconds, so a save gets only a moment more.
Checkpoints::~Checkpoints() {
    if (saving_.valid()) saving_.wait_for(1s);
    stop_.request_stop();
}

void Checkpoints::note_step(int64_t step) {
    if (std::exchange(step_, step) != step) eval_loss_.reset();
    position_ = state_.loader.position();
}

// Losses on other data say nothing about which weights are best on these.
void Checkpoints::note_eval_loss(double loss, uint32_t held_out) {
    if (held_out_.value_or(held_out) != held_out) eval_losses_.clear();
    held_out_ = held_out;
    eval_loss_ = loss;
}

bool Checkpoints::after_step() {
    if (saving_.valid() && saving_.wait_for(0s) == std::future_status::ready) join();
    const Wish wish = agree();
    const bool scheduled = settings_.save_every && step_ % *settings_.save_every == 0;
    const Reason reason = scheduled ? Reason::scheduled : Reason::unscheduled;
    if (wish >= Wish::save_again) {
        save_when_there_is_room(world_, unsaved_seconds(), [&] { save_now(reason); });
    } else if (scheduled || wish == Wish::save) {
        start(reason);
    }
    if (wish != Wish::stop) return false;
    const std::vector<int> signals = world_.all_gather_values(stop_signal());
    const int signal = std::ranges::max(signals, {}, exit_status_after);
    if (exit_status_after(signal) != 0)
        throw SharedError(exit_status_after(signal),
                          fmt::format("the run got signal {} ({})", signal, strsignal(signal)));
    log::note(fmt::format("stopped after step {}; the same command with --resume goes on from there", step_));
    return true;
}

void Checkpoints::finish() {
    if (!folder_.is_shared()) return;
    if (!settings_.save_every && !settings_.resume && saved_step_ == 0 && agree() != Wish::stop) return;
    try {
        save_now(settings_.save_every ? Reason::scheduled : Reason::unscheduled);
    } catch (const SharedError& error) {  // the model is smaller, and matters more
        log::warning(error.what());
    }
}

void Checkpoints::save_now(Reason reason) {
    if (!folder_.is_shared())
        throw SharedError(1, "the run must stop, and has no checkpoint, since not all ranks see --out");
    const auto outcome = [&] {
        join();
        return world_.all_gather(failure_)[0];
    };
    if (step_ == saved_step_ && outcome().empty()) return;
    start(reason);
    if (const std::string failure = outcome(); !failure.empty()) throw SharedError(1, failure);
}

// Clocks differ, a signal may reach only one rank, and only rank 0 knows how a save has ended.
Checkpoints::Wish Checkpoints::agree() const {
    const double interval = settings_.save_interval.value_or(usual_interval);
    const bool is_due = (interval > 0 && since_save_.seconds() >= interval) || (settings_.keep && is_best_so_far());
    Wish mine = is_due && folder_.is_shared() ? Wish::save : Wish::go_on;
    if (!failure_.empty() && settings_.asks_for_checkpoints()) mine = Wish::save_again;
    if (is_asked_to_stop(settings_.time_limit)) mine = Wish::stop;
    return std::ranges::max(world_.all_gather_values(mine));
}

bool Checkpoints::is_best_so_far() const {
    return world_.rank() == 0 && eval_loss_ && std::isfinite(*eval_loss_) &&
           std::ranges::all_of(eval_losses_, [&](const auto& entry) { return *eval_loss_ < entry.second; });
}

void Checkpoints::start(Reason reason) {
    const Stopwatch clock;
    join();
    const fs::path path =
        partial_name(checkpoint_path(settings_.out, step_)) / fmt::format("rank-{:05}.safetensors", world_.rank());
    auto shards = std::make_unique<StateWriter>(state_.model, state_.optimizer.states());
    Json receipt;
    if (shards->bytes() == 0 || !snapshot_fits(shards->bytes()) || !shards->take_snapshot())
        receipt = write_shards(*std::exchange(shards, nullptr), path, {});
    Manifest manifest = run_;
    manifest.step = step_;
    manifest.data = position_;
    if (eval_loss_ && std::isfinite(*eval_loss_)) eval_losses_[step_] = *eval_loss_;
    saving_ = std::async(std::launch::async,
                         [=, this, shards = std::move(shards), files = files_, losses = eval_losses_]() mutable {
                             if (shards)
                                 receipt = write_shards(*std::exchange(shards, nullptr), path, stop_.get_token());
                             if (state_.seen.is_here()) receipt["seen"] = state_.seen.checksum(manifest.data);
                             if (world_.rank() == 0) {
                                 commit(manifest, files, json_line(receipt));
                                 if (reason != Reason::rescue) delete_old(manifest.step, reason, losses);
                             } else {
                                 world_.post(0, World::Topic::shard_written, json_line(receipt));
                             }
                             return clock.seconds();
                         });
    saved_step_ = step_;
    since_save_ = {};
    stall_seconds_ = clock.seconds();
}

void Checkpoints::join() {
    if (!saving_.valid()) return;
    const OpenCalls::Entry open(world_.open_calls(), {"the saving of a checkpoint"}, [this] {
        const int rank = awaited_rank_;
        return rank == 0 ? std::vector<int>() : std::vector{rank};
    });
    try {
        const double seconds = saving_.get();
        failure_.clear();
        since_whole_ = since_save_;
        log::note(fmt::format("saved {} in {:.3f} s; training waited {:.3f} s",
                              checkpoint_path(settings_.out, saved_step_).string(), seconds, stall_seconds_));
    } catch (const RunError& error) {
        failure_ = fmt::format("cannot save the checkpoint of step {}: {}", saved_step_, error.what());
        eval_losses_.erase(saved_step_);
        if (!settings_.asks_for_checkpoints()) log::warning(failure_);  // there may still be room for the model
    }
}

// Half of what is spare, since the data needs some too, and a later step may need more than any so far.
bool Checkpoints::snapshot_fits(int64_t bytes) const {
    Device& device = state_.model.device();
    const Arena& arena = device.arena();
    return 2 * bytes <= (device.backend() == Backend::cpu ? arena.capacity() - arena.peak()
                                                          : host_.memory_bytes - device.host().arena().capacity());
}

void Checkpoints::commit(Manifest manifest, const ModelFiles& files, const std::string& own_receipt) {
    const fs::path folder = checkpoint_path(settings_.out, manifest.step);
    const fs::path partial = partial_name(folder);
    std::vector<Json> receipts{Json::parse(own_receipt)};
    for (awaited_rank_ = 1; awaited_rank_ < world_.size(); awaited_rank_++)
        receipts.push_back(Json::parse(await_receipt(awaited_rank_)));
    awaited_rank_ = 0;
    try {
        for (const Json& receipt : receipts) {
            if (receipt.contains("error")) throw RunError("{}", receipt["error"].get<std::string>());
            if (receipt.contains("seen")) manifest.seen_samples = receipt["seen"];
            if (receipt.contains("name"))
                manifest.shards.push_back({receipt["name"], receipt["bytes"], receipt["crc32"]});
        }
        for (const FileRecord& shard : manifest.shards) {
            if (!appears(partial / shard.name, longest_nfs_delay))
                throw RunError("rank 0 cannot see {}", (partial / shard.name).string());
        }
        fs::create_directories(partial);
        write_model_files(state_.model.spec(), files, partial);
        for (const auto& file : read_model_files(partial))
            manifest.model_files.push_back(FileRecord::of(partial, file.first));
        manifest.write(partial);
        if (const fs::path metrics = fs::path(settings_.out) / metrics_file; fs::exists(metrics))
            sync_path(metrics);  // a resume will not write these steps' lines again
        sync_path(settings_.out);
        publish(folder);
    } catch (const std::exception& error) {
        std::error_code ignored;
        fs::remove_all(partial, ignored);
        throw RunError("{}", error.what());
    }
}

std::string Checkpoints::await_receipt(int rank) const {
    while (!stop_.stop_requested()) {
        if (auto note = world_.collect(World::Topic::shard_written, rank)) return std::move(note->text);
        std::this_thread::sleep_for(2ms);
    }
    throw RunError("the run ended before rank {} had saved", rank);
}

// Without --keep, only those go that nobody asked for by their step, and only if this process saved them.
void Checkpoints::delete_old(int64_t step, Reason reason, const EvalLosses& losses) {
    const auto best = std::ranges::min_element(losses, {}, &EvalLosses::value_type::second);
    try {
        std::vector<int64_t> steps;  // the newest first
        if (settings_.keep) {
            steps = checkpoint_steps(settings_.out);
        } else if (reason == Reason::unscheduled) {
            unscheduled_.push_front(step);
            steps.assign(unscheduled_.begin(), unscheduled_.end());
        }
        for (size_t i = settings_.keep.value_or(unscheduled_kept); i < steps.size(); i++) {
            if (best != losses.end() && best->first == steps[i]) continue;
            const fs::path old = checkpoint_path(settings_.out, steps[i]);
            if (holds_only_its_own(old)) remove_whole(old);
            std::erase(unscheduled_, steps[i]);
        }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save tries again
    }
}

}  // namespace titanite
