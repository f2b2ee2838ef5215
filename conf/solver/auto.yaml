# The library chooses by the kind of problem and the size of the batch.
{}
