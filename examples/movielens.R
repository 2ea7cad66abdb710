# The recommender's example: turns MovieLens into records, and writes a model for them.
#
#     Rscript examples/movielens.R OUT_DIR      writes train.jsonl, test.jsonl and model/config.json
#
# These are 100,004 ratings of 9,066 films by 671 people, which GroupLens Research at the University of Minnesota
# collected. R's package dslabs, by Rafael A. Irizarry and Amy Gill, has them under the Artistic License 2.0; Debian
# calls it r-cran-dslabs. GroupLens sets its own terms for the ratings, and asks that this be cited:
# F. Maxwell Harper and Joseph A. Konstan, "The MovieLens Datasets: History and Context", ACM TiiS 5(4), 2015.
out <- commandArgs(trailingOnly = TRUE)[1]
data(movielens, package = "dslabs")
set.seed(1)
ratings <- movielens[sample(nrow(movielens)), ]

# Each table's rows are numbered from 0. A film has a bag of genres, and one row of each of the other tables.
row_of <- function(values) match(values, sort(unique(values))) - 1L
year <- ifelse(is.na(ratings$year), 2000L, ratings$year)
genres <- strsplit(as.character(ratings$genres), "|", fixed = TRUE)
all_genres <- sort(unique(unlist(genres)), method = "radix")
bags <- vapply(genres, function(names) paste(match(names, all_genres) - 1L, collapse = ", "), "")
user <- row_of(ratings$userId)
film <- row_of(ratings$movieId)
decade <- row_of(year %/% 10)

# The label says whether the film got four stars or more. The dense features are when, and how old the film was then.
rated <- 1970 + ratings$timestamp / (365.25 * 86400)
records <- sprintf('{"label": %d, "dense": [%.4f, %.4f], "sparse": [[%d], [%d], [%s], [%d]]}',
                   as.integer(ratings$rating >= 4), (rated - 2006) / 10, log1p(pmax(rated - year, 0)) - 2,
                   user, film, bags, decade)

dir.create(file.path(out, "model"), recursive = TRUE, showWarnings = FALSE)
is_test <- seq_along(records) <= 10000
writeLines(records[is_test], file.path(out, "test.jsonl"))
writeLines(records[!is_test], file.path(out, "train.jsonl"))
tables <- sprintf('    {"name": "%s", "rows": %d}', c("user", "film", "genre", "decade"),
                  c(max(user) + 1L, max(film) + 1L, length(all_genres), max(decade) + 1L))
writeLines(c('{', '  "model_type": "dlrm",', '  "dense_features": 2,', '  "embedding_dim": 16,',
             '  "tables": [', paste(tables, collapse = ",\n"), '  ],',
             '  "dense_layers": [16, 16],', '  "over_layers": [64, 32, 1],',
             '  "interaction": "cross",', '  "cross_layers": 2,', '  "cross_rank": 16', '}'),
           file.path(out, "model", "config.json"))
