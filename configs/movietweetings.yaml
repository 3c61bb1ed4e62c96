# MovieTweetings (Dooms, De Pessemier and Martens, 2013): will this user rate this movie 8 or more?
#   lightning-rec fit --config configs/movietweetings.yaml --data.path liked.csv
# The file has the columns user, movie, year, genres and liked, in time order.
data:
  label: liked
  multi_valued: [genres]
