{{- /* This renders nothing. It stops the install at a misspelt key, which the schema would take for a foreign one. */}}
{{- $known := .Files.Get "files/known-values.json" | fromJson }}
{{- range $path := include "joiner.foreignKeys" . | fromJsonArray }}
{{- $key := last $path }}
{{- $parent := initial $path | join "." }}
{{- range $own := (get $known $parent).own }}
{{- if include "joiner.isMisspelling" (list $key $own) }}
{{- fail (printf "%s is no value of this chart; did you mean %s?" (join "." $path) (append (initial $path) $own | join ".")) }}
{{- end }}
{{- end }}
{{- end }}
