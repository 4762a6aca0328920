# Prints the calls per second of clustermq on two warm workers, given a chunk size.
options(clustermq.scheduler = "multicore", clustermq.host = "127.0.0.1")
pool <- clustermq::workers(2)
doubled <- function(n) {
    clustermq::Q(function(x) 2 * x, x = seq_len(n), workers = pool, verbose = FALSE,
                 rettype = "numeric", chunk_size = n / 8)
}
invisible(doubled(80))
n <- 400000
seconds <- replicate(3, system.time(stopifnot(sum(doubled(n)) == n * (n + 1)))[["elapsed"]])
invisible(pool$cleanup(timeout = 0.2))
cat(n / median(seconds), "\n")
