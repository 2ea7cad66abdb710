// titanite generate: answers one prompt, printing each token as it comes.
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "commands/commands.h"
#include "commands/setup/machine.h"
#include "commands/setup/model_source.h"
#include "core/json.h"
#include "core/log.h"
#include "core/random.h"
#include "core/text.h"
#include "model/generator.h"
#include "model/sampling.h"

namespace titanite {
namespace {

Sample encode_prompt(const Options& options, const Encoder& encoder) {
    Encoder::Prompt prompt{*options.prompt, {}, options.system, options.raw, options.no_think};
    const std::vector<fs::path> roots(options.media_roots.begin(), options.media_roots.end());
    for (const std::string& image : options.images) prompt.images.push_back(find_under(roots, image));
    for (const std::string& video : options.videos) prompt.videos.push_back(find_under(roots, video));
    Sample sample = encoder.encode_prompt(prompt);
    for (const std::string& warning : sample.warnings) log::warning(warning);
    return sample;
}

// --max-tokens limits the prompt and the answer together, as it does a training sample.
int64_t answer_limit(const Options& options, int64_t prompt_tokens) {
    if (!options.max_tokens) return options.max_new_tokens;
    if (*options.max_tokens <= prompt_tokens) {
        throw InputError(
            "the prompt has {} tokens, so --max-tokens {} leaves no room for an answer; --max-new-tokens limits the "
            "answer alone",
            prompt_tokens, *options.max_tokens);
    }
    return std::min(options.max_new_tokens, *options.max_tokens - prompt_tokens);
}

// A token can end inside a character. Text is held back until it is whole, and what never is becomes U+FFFD.
class AnswerPrinter {
public:
    void add(const std::string& bytes) {
        held_ += bytes;
        const std::string text = valid_utf8(held_);
        if (text.ends_with("\uFFFD")) return;
        held_.clear();
        fmt::print("{}", isatty(STDOUT_FILENO) != 0 ? printable(text) : text);
        std::fflush(stdout);
    }

private:
    static std::string valid_utf8(const std::string& bytes) { return Json::parse(json_line(bytes)); }

    std::string held_;
};

}  // namespace

void run_generate(const Options& options, World& world) {
    const ModelSource source(options);
    const Tokenizer& tokenizer = source.encoder.tokenizer();
    const std::vector<int32_t> stops = source.encoder.stop_tokens();
    Sample unseen = encode_prompt(options, source.encoder);
    const int64_t limit = answer_limit(options, std::ssize(unseen.input_ids));
    const Machine machine(options, world, &source.spec);
    if (world.rank() != 0) return;  // one sequence is no work to share

    Mesh alone(*machine.device);
    const auto model = build_model(options, source, alone);
    Generator generator(*model, std::ssize(unseen.input_ids) + limit);
    const Sampling sampling{options.temperature, options.top_k, options.top_p};
    const Random random(options.seed, "sampling");
    AnswerPrinter printer;
    int64_t count = 0;
    for (; count < limit; count++) {
        const int32_t token = sampling.pick(generator.next_logits(unseen), random.uniform(count));
        if (std::find(stops.begin(), stops.end(), token) != stops.end()) break;
        if (!tokenizer.is_special(token)) printer.add(tokenizer.decode(token));
        unseen = {.input_ids = {token}};
    }
    printer.add("\n");
    if (count == limit)
        log::warning(fmt::format("the answer was cut at {}; --max-new-tokens allows more", count_of(limit, "token")));
}

}  // namespace titanite
