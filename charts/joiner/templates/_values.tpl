{{/* The paths of the keys that belong to some other chart, as JSON. Teams share one file of values between charts. */}}
{{- define "joiner.foreignKeys" -}}
{{- $foreign := list }}
{{- range $parent, $known := .Files.Get "files/known-values.json" | fromJson }}
{{- $steps := splitList "." $parent | compact }}
{{- $given := merge dict $.Values }}
{{- range $steps }}{{ $given = get $given . | default dict }}{{ end }}
{{- range keys $given | sortAlpha }}
{{- if not (or (has . $known.own) (has . $known.ignored)) }}{{ $foreign = append $foreign (append $steps .) }}{{ end }}
{{- end }}
{{- end }}
{{- toJson $foreign }}
{{- end }}

{{/*
Takes a key and one of the chart's own. They are alike if dropping at most one letter from each makes them equal,
whatever their case, dashes and underscores. Too many real words are that near to a short key, so only its plural is.
*/}}
{{- define "joiner.isMisspelling" -}}
{{- $key := regexReplaceAll "[-_]" (index . 0 | lower) "" }}
{{- $own := index . 1 | lower }}
{{- if lt (len $own) 5 }}
{{- if eq (trimSuffix "s" $key) (trimSuffix "s" $own) }}true{{ end }}
{{- else if has (sub (len $key) (len $own) | int) (list -1 0 1) }}
{{- $shortened := dict $own true }}
{{- range until (len $own) }}{{ $_ := set $shortened (print (substr 0 . $own) (substr (add1 . | int) -1 $own)) true }}{{ end }}
{{- if hasKey $shortened $key }}true{{ end }}
{{- range until (len $key) }}{{ if hasKey $shortened (print (substr 0 . $key) (substr (add1 . | int) -1 $key)) }}true{{ end }}{{ end }}
{{- end }}
{{- end }}
