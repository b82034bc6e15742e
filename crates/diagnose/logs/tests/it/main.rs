mod causes;
mod event_log;
mod formats;
mod logs;
mod mask;
