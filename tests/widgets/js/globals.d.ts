// What explorer/widgets/frontend/bundle.py defines beside the modules.
declare const STYLE_SHEET: string;
declare const VIEWS: Record<string, [title: string, view: any, purpose: string]>;
