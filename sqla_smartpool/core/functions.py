"""What a name before a parenthesis can be in Postgres, short of a function that we don't know."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Keywords and type names.
SYNTAX = _words("""
    all and any array as between bernoulli bit both by case cast char character coalesce conflict
    cube decimal distinct do else escape except exists extract filter first float for from greatest
    group grouping having ilike in intersect interval is join lateral least like limit materialized
    next normalize not nullif numeric offset on only operator or over overlaps overlay position
    repeatable returning rollup row select set sets some substring system then time timestamp
    timestamptz timetz to trim union using values varbit varchar varying vector when where with zone
""")

# Built-in functions that neither write nor lock.
READING = _words("""
    abs acos age array_agg array_append array_cat array_dims array_fill array_length array_lower
    array_ndims array_position array_positions array_prepend array_remove array_replace
    array_to_json array_to_string array_upper ascii asin atan atan2 avg bit_and bit_length bit_or
    bool_and bool_or btrim cardinality cbrt ceil ceiling char_length character_length chr
    clock_timestamp col_description concat concat_ws convert_from convert_to corr cos count
    cume_dist current_database current_schema current_schemas current_setting date date_bin
    date_part date_trunc daterange decode degrees dense_rank div encode every exp first_value floor
    format format_type gen_random_uuid generate_series generate_subscripts has_schema_privilege
    has_table_privilege hashtext host initcap int4range int8range isempty isfinite json_agg
    json_array_elements json_array_elements_text json_array_length json_build_array
    json_build_object json_each json_each_text json_extract_path json_extract_path_text json_object
    json_object_agg json_object_keys json_strip_nulls json_to_record json_to_recordset json_typeof
    jsonb_agg jsonb_array_elements jsonb_array_elements_text jsonb_array_length jsonb_build_array
    jsonb_build_object jsonb_each jsonb_each_text jsonb_exists jsonb_extract_path
    jsonb_extract_path_text jsonb_insert jsonb_object jsonb_object_agg jsonb_object_keys
    jsonb_path_exists jsonb_path_match jsonb_path_query jsonb_path_query_array
    jsonb_path_query_first jsonb_populate_record jsonb_populate_recordset jsonb_pretty jsonb_set
    jsonb_strip_nulls jsonb_to_record jsonb_to_recordset jsonb_typeof justify_interval lag
    last_value lead left length ln log log10 lower lpad ltrim make_date make_interval make_time
    make_timestamp make_timestamptz max md5 min mod mode now nth_value ntile num_nonnulls num_nulls
    numrange obj_description octet_length percent_rank percentile_cont percentile_disc
    pg_backend_pid pg_collation_is_visible pg_get_constraintdef pg_get_expr pg_get_indexdef
    pg_get_serial_sequence pg_get_viewdef pg_is_in_recovery pg_sleep pg_table_is_visible
    pg_type_is_visible pg_typeof phraseto_tsquery pi plainto_tsquery pow power quote_ident
    quote_literal radians random rank regexp_count regexp_like regexp_match regexp_matches
    regexp_replace regexp_split_to_array regexp_split_to_table regexp_substr repeat replace reverse
    right round row_number row_to_json rpad rtrim setweight sha256 sign sin split_part sqrt
    starts_with statement_timestamp stddev stddev_pop stddev_samp string_agg string_to_array strpos
    substr sum tan timezone to_char to_date to_hex to_json to_jsonb to_number to_regclass to_regtype
    to_timestamp to_tsquery to_tsvector transaction_timestamp translate trunc ts_headline ts_rank
    ts_rank_cd tsrange tstzrange unnest upper var_pop var_samp variance version
    websearch_to_tsquery width_bucket
""")

# The same, from everyday extensions. PostGIS has too many to list, and all begin with this.
FROM_EXTENSIONS = _words("digest similarity unaccent uuid_generate_v4 word_similarity")
POSTGIS_PREFIX = "st_"

# Built-in functions that write or lock, but for no longer than the transaction.
WRITING = _words("""
    currval lastval nextval pg_advisory_xact_lock pg_advisory_xact_lock_shared pg_current_xact_id
    pg_notify pg_try_advisory_xact_lock pg_try_advisory_xact_lock_shared setval txid_current
""")

SESSION_LOCKING = _words("""
    pg_advisory_lock pg_advisory_lock_shared pg_advisory_unlock pg_advisory_unlock_all
    pg_advisory_unlock_shared pg_try_advisory_lock pg_try_advisory_lock_shared
""")
