#include "commands/generate/answerer.h"

#include "commands/setup/memory_check.h"

namespace titanite {

int64_t answer_limit(const GenerateSettings& settings, int64_t max_tokens, const Sample& prompt) {
    const int64_t prompt_tokens = std::ssize(prompt.input_ids);
    if (max_tokens == 0) return settings.max_new_tokens;
    if (max_tokens <= prompt_tokens) {
        throw InputError(
            "the prompt has {} tokens, so --max-tokens {} leaves no room for an answer; --max-new-tokens limits the "
            "answer alone",
            prompt_tokens, max_tokens);
    }
    return std::min(settings.max_new_tokens, max_tokens - prompt_tokens);
}

Question Questions::at(int64_t index) const {
    return ask(dataset.read(index), {.system = settings.system, .raw = settings.raw, .no_think = settings.no_think},
               encoder);
}

std::vector<Answer> Answerer::advance() {
    if (open_.empty() && left_in_group_ == 0) start_group();
    fill_slots();
    const Tokenizer& tokenizer = questions_.encoder.tokenizer();
    std::vector<Answer> done;
    for (const NextToken& next : generator_->advance()) {
        Answer& answer = open_.at(next.id);
        answer.tokens++;
        answer.is_cut = !next.is_stop;
        if (!next.is_stop && !tokenizer.is_special(next.token)) answer.text += tokenizer.decode(next.token);
        if (next.is_last) done.push_back(std::move(open_.extract(next.id).mapped()));
    }
    return done;
}

// Every slot has room for the longest sequence. So that one long question does not take the others' room for the whole
// run, each group of questions gets a cache of its own.
void Answerer::start_group() {
    const GenerateSettings& settings = questions_.settings;
    left_in_group_ = std::min(std::ssize(tasks_), 16 * settings.batch_size);
    int64_t capacity = 0;
    for (int64_t i = 0; i < left_in_group_; i++)
        capacity = std::max(capacity, tasks_[i].prompt.tokens + tasks_[i].limit);
    generator_.reset();
    const Arena& arena = model_.device().arena();
    const int64_t weights = arena.used();
    generator_.emplace(model_, std::min(left_in_group_, settings.batch_size), capacity,
                       Sampling{settings.temperature, settings.top_k, settings.top_p},
                       questions_.encoder.stop_tokens());

    const Backend backend = model_.device().backend();
    const int64_t logits = generator_->slots() * model_.spec().config.decoder.vocabulary * size_of(DType::fp32);
    const int64_t beside_cache = arena.capacity() - (arena.used() - weights) - logits;
    pass_limit_ = find_memory_limit(model_.spec(), {}, 0, {backend}, beside_cache, 1).limit;
    pass_limit_.tokens = std::min(pass_limit_.tokens, packing_rules({}, {}, backend).micro_tokens);
}

// A prompt that is over the limit by itself starts alone.
void Answerer::fill_slots() {
    int64_t cost = generator_->running();
    for (bool is_first = true; left_in_group_ > 0 && generator_->running() < generator_->slots(); is_first = false) {
        const Task task = tasks_.front();
        cost += pass_limit_.cost(task.prompt.tokens, task.prompt.patches());
        if (cost > pass_limit_.tokens && !is_first) return;
        Question question = questions_.at(task.index);
        if (std::ssize(question.prompt.input_ids) != task.prompt.tokens)
            throw InputError("{}: it changed while it was being read", questions_.dataset.place(task.index).text());
        const Random random(Random(seed_, "records").bits(task.index), "sampling");
        generator_->start({std::move(question.prompt), task.limit, random, task.index});
        open_[task.index] = {.index = task.index, .reference = std::move(question.reference)};
        tasks_.pop_front();
        left_in_group_--;
    }
}

}  // namespace titanite
