# The Adult census data (Becker and Kohavi, 1996): a file with no header and a label in words.
#   lightning-rec fit --config configs/adult.yaml --data.path adult.data
data:
  columns: [age, workclass, fnlwgt, education, education_num, marital_status, occupation, relationship,
            race, sex, capital_gain, capital_loss, hours_per_week, native_country, income]
  label: income
  positive: ">50K"
  numeric: [age, education_num, capital_gain, capital_loss, hours_per_week]
  ignored: [fnlwgt]  # a sampling weight, not a fact about the person
