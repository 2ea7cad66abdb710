// titanite prepare: tokenizes documents once, into llm.c's token shards.
// The shards hold the same stream of tokens that --seq-len makes of the documents themselves.
#include <fmt/format.h>
#include <omp.h>

#include "commands/commands.h"
#include "commands/setup/data_flags.h"
#include "commands/setup/model_source.h"
#include "commands/setup/open_data.h"
#include "commands/train/run_folder.h"
#include "core/log.h"
#include "core/text.h"
#include "data/loader.h"
#include "data/workers.h"
#include "model/io/folder.h"

namespace titanite {
namespace {

constexpr int64_t entries_per_thread = 256;  // in memory at once

Encoder choose_encoder(const ModelSettings& model, const std::string& tokenizer) {
    if (model.name.empty() == tokenizer.empty())
        throw InputError("prepare needs either --model or --tokenizer, to say how the text is tokenized");
    if (tokenizer.empty()) return ModelSource(model, Command::prepare).encoder;
    return {find_model_folder(tokenizer), {}};
}

struct Document {
    std::vector<int32_t> tokens;
    std::vector<std::string> warnings;
    SampleReport report;
};

Document tokenize(const DataFiles& files, int64_t entry, const Encoder& encoder) {
    try {
        const Record record = files.read(entry);
        if (!record.text)
            throw InputError("this is a chat, and shards keep no labels; give chats to `titanite train` as they are");
        Sample sample = encoder.encode_document(record);
        return {std::move(sample.input_ids), std::move(sample.warnings)};
    } catch (const InputError& error) {
        return {.report = {.problem = error.what(), .fatal = dynamic_cast<const SetupError*>(&error) != nullptr}};
    }
}

// Returns the lines of skipped.jsonl.
std::vector<std::string> write_tokens(bool skip_bad_samples, const DataFiles& files, const Encoder& encoder,
                                      ShardWriter& writer) {
    const int64_t threads = omp_get_max_threads();
    std::vector<std::string> skipped;
    std::set<std::string> warned;
    log::Pace pace;
    for (int64_t entry = 0; entry < files.size();) {
        const int64_t count = std::min(threads * entries_per_thread, files.size() - entry);
        std::vector<int32_t> tokens;
        for (const Document& document :
             map_on_threads(count, threads, [&](int64_t turn) { return tokenize(files, entry + turn, encoder); })) {
            tokens.insert(tokens.end(), document.tokens.begin(), document.tokens.end());
            if (!document.report.problem.empty()) {
                stop_unless_skippable(document.report, files.place(entry), skip_bad_samples);
                skipped.push_back(skipped_line(files.place(entry), document.report.problem));
            }
            for (const std::string& warning : document.warnings) {
                if (warned.insert(warning).second) log::warning(files.place(entry).text() + ": " + warning);
            }
            entry++;
        }
        writer.append(tokens);
        if (pace.is_due())
            log::progress(fmt::format("{}%, {}", 100 * entry / files.size(), count_of(writer.tokens(), "token")));
    }
    return skipped;
}

}  // namespace

void run_prepare(const Settings& settings) {
    if (settings.machine.threads) omp_set_num_threads(static_cast<int>(*settings.machine.threads));
    const Encoder encoder = choose_encoder(settings.model, settings.prepare.tokenizer);
    const DataFiles files({settings.data.files.begin(), settings.data.files.end()},
                          {.columns = parse_columns(settings.data.columns)}, true);
    files.check_columns();
    if (const std::vector<fs::path> shards = files.shard_paths(); !shards.empty())
        throw InputError("{}: this is a token shard already; give it to `titanite train` as it is", shards[0].string());

    const fs::path folder = create_out_folder(settings.prepare.out);
    ShardWriter writer(folder, encoder.tokenizer().size(), settings.prepare.shard_tokens);
    const std::vector<std::string> skipped = write_tokens(settings.data.skip_bad_samples, files, encoder, writer);
    if (!skipped.empty()) {
        const fs::path list = unused_name(folder / "skipped.jsonl");
        write_file(list, fmt::to_string(fmt::join(skipped, "")));
        log::warning(fmt::format("skipped {}; see {}", count_of(std::ssize(skipped), "bad record"), list.string()));
    }
    if (writer.tokens() == 0) throw InputError("every record is bad, so there is no shard to write");
    const int64_t shards = writer.finish();
    log::note(fmt::format("wrote {} of {} bits, in {}. To train on them, pass --data {} --seq-len N",
                          count_of(writer.tokens(), "token"), 8 * writer.token_bytes(), count_of(shards, "shard"),
                          (folder / "shard_*.bin").string()));
}

}  // namespace titanite
